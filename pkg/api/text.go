package api

import (
	"strings"
	"unicode"
)

// PlainText returns s as one line of at most limit characters that is safe to show in a terminal.
// Each run of spaces and unprintable characters becomes one space, and a cut is marked with "…".
func PlainText(s string, limit int) string {
	words := strings.FieldsFunc(s, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	text := []rune(strings.Join(words, " "))
	if len(text) > limit && limit > 0 {
		text[limit-1] = '…'
	}
	return string(text[:min(len(text), max(limit, 0))])
}
