package api

import "testing"

func TestPlainTextIsOneSafeLineWithinItsLimit(t *testing.T) {
	for _, c := range []struct {
		text  string
		limit int
		want  string
	}{
		{"Lüfter 故障", 9, "Lüfter 故障"},
		{"Lüfter 故障", 8, "Lüfter …"},
		{" two\r\n\tlines ", 20, "two lines"},
		{"\x1b[2Jred\u009b\a", 20, "[2Jred"},
		{"left\u202eright", 20, "left right"},
		{"bad\xffbyte", 20, "bad\ufffdbyte"},
		{"text", 0, ""},
	} {
		if got := PlainText(c.text, c.limit); got != c.want {
			t.Errorf("PlainText(%q, %d) = %q, want %q", c.text, c.limit, got, c.want)
		}
	}
}
