package bench

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// comparison has the figures that are measured for each column.
type comparison []*figure

type figure struct {
	name, unit string
	targets    []target
	samples    map[column]samples
}

// target limits gpuward's median: to a multiple of another column's, or if that is ours, to a value.
type target struct {
	limit float64
	of    column
}

func atMost(times float64, of column) target { return target{times, of} }
func upTo(value float64) target              { return target{value, ours} }

func (c *comparison) add(name, unit string, targets ...target) *figure {
	f := &figure{name, unit, targets, map[column]samples{}}
	*c = append(*c, f)
	return f
}

func (f *figure) add(c column, value float64)       { f.samples[c] = append(f.samples[c], value) }
func (f *figure) addTime(c column, d time.Duration) { f.add(c, d.Seconds()*1000) }

// ratio divides gpuward's median by another column's.
func (f *figure) ratio(c column) string {
	if len(f.samples[c]) == 0 || f.samples[c].median() == 0 {
		return ""
	}
	return number(f.samples[ours].median() / f.samples[c].median())
}

func (f *figure) verdict() string {
	var verdicts []string
	for _, t := range f.targets {
		limit, text := t.limit, fmt.Sprintf("≤ %g", t.limit)
		if t.of != ours {
			if len(f.samples[t.of]) == 0 {
				continue
			}
			limit *= f.samples[t.of].median()
			text += map[column]string{peerTuned: " × peer", floor: " × floor"}[t.of]
		}
		if f.samples[ours].median() <= limit {
			verdicts = append(verdicts, text+": met")
		} else {
			verdicts = append(verdicts, text+": MISSED")
		}
	}
	return strings.Join(verdicts, "; ")
}

// tables returns one table, or none if nothing was compared.
func (c comparison) tables(withPeer bool) []*table {
	if len(c) == 0 {
		return nil
	}
	t := &table{title: "One node with eight GPUs (median / p99; ratios are of medians)"}
	t.add("Figure", "Unit", "Samples", "gpuward", "Floor", "÷ floor", "Peer, tuned", "÷ peer", "Peer, defaults", "Target")
	for _, f := range c {
		t.add(f.name, f.unit, fmt.Sprint(len(f.samples[ours])), f.samples[ours].String(), f.samples[floor].String(), f.ratio(floor),
			f.samples[peerTuned].String(), f.ratio(peerTuned), f.samples[peerDefaults].String(), f.verdict())
	}
	for i, row := range t.rows {
		if !withPeer {
			t.rows[i] = slices.Delete(row, 6, 9)
		}
	}
	return []*table{t}
}

func TestAFigureIsHeldAgainstTheTargetsThatWereMeasured(t *testing.T) {
	for want, measured := range map[string]map[column]samples{
		"≤ 0.5 × peer: met; ≤ 1.5 × floor: MISSED; ≤ 4: met": {ours: {4}, peerTuned: {8}, floor: {2}},
		"≤ 1.5 × floor: met; ≤ 4: MISSED":                    {ours: {5}, floor: {4}},
	} {
		f := figure{targets: []target{atMost(0.5, peerTuned), atMost(1.5, floor), upTo(4)}, samples: measured}
		if got := f.verdict(); got != want {
			t.Errorf("the verdict on %v is %q, want %q", measured, got, want)
		}
	}
}
