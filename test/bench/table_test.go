package bench

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
	"time"
)

// samples are repeated measurements of one thing. Times are in milliseconds.
type samples []float64

func (s *samples) add(d time.Duration) { *s = append(*s, d.Seconds()*1000) }

// percentile returns the smallest sample that at least p percent of them do not exceed.
func (s samples) percentile(p int) float64 {
	return slices.Sorted(slices.Values(s))[(len(s)*p+99)/100-1]
}

func (s samples) median() float64 { return s.percentile(50) }

func (s samples) String() string {
	switch len(s) {
	case 0:
		return ""
	case 1:
		return number(s[0])
	default:
		return number(s.median()) + " / " + number(s.percentile(99))
	}
}

func timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}

// number keeps three digits, and all that come before the point.
func number(x float64) string {
	if x == math.Trunc(x) {
		return strconv.FormatFloat(x, 'f', 0, 64)
	}
	return strconv.FormatFloat(x, 'f', max(0, 2-int(math.Floor(math.Log10(math.Abs(x))))), 64)
}

// table is a title, and rows of which the first is the heading.
type table struct {
	title string
	rows  [][]string
}

func (l *lab) newTable(title string, heading ...string) *table {
	t := &table{title, [][]string{heading}}
	l.tables = append(l.tables, t)
	return t
}

func (t *table) add(cells ...string) { t.rows = append(t.rows, cells) }

func (t *table) String() string {
	var text strings.Builder
	fmt.Fprintln(&text, t.title)
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range t.rows {
		fmt.Fprintln(w, "  "+strings.Join(row, "\t"))
	}
	w.Flush()
	return text.String()
}

func TestSamplesShowTheirMedianAndP99(t *testing.T) {
	var hundred samples
	for i := range 100 {
		hundred = append(hundred, float64(100-i))
	}
	for want, s := range map[string]samples{
		"":            nil,
		"0.0312":      {0.03123},
		"1.23 / 1235": {1234.6, 0.5, 1.234},
		"50 / 99":     hundred,
	} {
		if got := s.String(); got != want {
			t.Errorf("%v show as %q, want %q", []float64(s), got, want)
		}
	}
}
