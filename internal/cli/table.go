package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/gpuward/gpuward/internal/control"
)

func printGPUs(out io.Writer, gpus []control.GPU) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(strings.Map(printable, cell), "-")
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) // Flush reports a failed write.
	}
	row("DEVICE", "PRODUCT", "PCI", "UUID", "HEALTH", "FENCED", "CAUSE", "REMEDY")
	for _, g := range gpus {
		fenced := "no"
		if g.Fenced {
			fenced = "yes"
		}
		row(g.Name, g.Product, g.Address, g.UUID, g.Health, fenced, g.Cause, g.Remedy)
	}
	return table.Flush()
}

// printable keeps a driver's text from breaking the table or steering the terminal.
func printable(r rune) rune {
	if unicode.IsPrint(r) {
		return r
	}
	return '?'
}
