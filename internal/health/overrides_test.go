package health

import (
	"strconv"
	"strings"
	"testing"
)

func mustList(t *testing.T, text string) XIDList {
	t.Helper()
	var list XIDList
	if err := list.Set(text); err != nil {
		t.Fatalf("%q: %v", text, err)
	}
	return list
}

func TestXIDListTakesWhatPeopleType(t *testing.T) {
	for text, want := range map[string]string{
		"":                "",
		" , ":             "",
		"13,31,":          "13,31",
		" 13, 31 ;43  45": "13,31,43,45",
		"13\r\n31\t43\n":  "13,31,43",
		"\uFEFF79":        "79",
		"13,\u00a031":     "13,31",
		"079":             "79",
		"144-150":         "144-150",
		"144 - 150, 74":   "144-150,74",
		"144–150":         "144-150",
		"79-79":           "79",
		"ALL":             "all",
		"79;All":          "all,79",
	} {
		if list := mustList(t, text); list.String() != want {
			t.Errorf("%q is read as %q, want %q", text, list.String(), want)
		}
	}
}

func TestXIDListNamesTheBadEntryAndAddsNothing(t *testing.T) {
	for _, entry := range []string{"xid79", "9x", "0", "-5", "5-", "150-144", "1-2-3", "10000", "99999999999999999999", "7.9", "0x4f", "none", "٧٩"} {
		list := mustList(t, "13")
		if err := list.Set("31," + entry); err == nil || !strings.Contains(err.Error(), strconv.Quote(entry)) || list.String() != "13" {
			t.Errorf("%q: error %v, list %q", entry, err, list.String())
		}
	}
}

func TestOverridesWorkBothWays(t *testing.T) {
	for _, c := range []struct {
		ignore, fence string
		unknown       bool
		want          map[int]Verdict
	}{
		{ignore: "95,109", want: map[int]Verdict{95: Healthy, 109: Healthy, 79: Unhealthy}},
		{fence: "13 109 144-146 999", want: map[int]Verdict{13: Unhealthy, 109: Unhealthy, 145: Unhealthy, 999: Unhealthy, 147: Degraded, 31: Healthy}},
		{ignore: "all", fence: "79", unknown: true, want: map[int]Verdict{79: Unhealthy, 95: Healthy, 999: Healthy}},
		{ignore: "13", fence: "all", want: map[int]Verdict{13: Healthy, 31: Unhealthy, 999: Unhealthy, 154: Healthy}},
		{ignore: "998", unknown: true, want: map[int]Verdict{999: Unhealthy, 998: Healthy, 13: Healthy}},
	} {
		p := Policy{Overrides: Overrides{mustList(t, c.ignore), mustList(t, c.fence), c.unknown}}
		if err := p.Overrides.Validate(); err != nil {
			t.Errorf("ignore %q, fence %q: %v", c.ignore, c.fence, err)
		}
		for code, want := range c.want {
			if got := verdict(judge(p, Record{}, asksNothing(0), xid(1, code), asksNothing(9))); got != want {
				t.Errorf("ignore %q, fence %q: XID %d is %s, want %s", c.ignore, c.fence, code, got, want)
			}
		}
	}
}

func TestAnEntryInBothListsIsNamed(t *testing.T) {
	for _, c := range []struct{ ignore, fence, want string }{{"13,79", "79", "79"}, {"144-150", "1,149-160", "149"}, {"all", "ALL", "all"}} {
		err := Overrides{Ignore: mustList(t, c.ignore), Fence: mustList(t, c.fence)}.Validate()
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("ignore %q, fence %q: error %v, want one that names %s", c.ignore, c.fence, err, c.want)
		}
	}
}

func FuzzXIDList(f *testing.F) {
	for _, seed := range []string{"", "13, 31;", "ALL 144 - 150", "1-9999", "5--6", "99999999999999999999", "\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var list XIDList
		if err := list.Set(text); err != nil && list.String() != "" {
			t.Fatalf("%v, yet the list is %q", err, list.String())
		}
		if again := mustList(t, list.String()); again.String() != list.String() {
			t.Errorf("%q is read back as %q", list.String(), again.String())
		}
		if list.names(0) || list.names(maxXID+1) {
			t.Errorf("%q names a code that is out of range", list.String())
		}
	})
}
