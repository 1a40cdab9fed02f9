package main

import (
	"fmt"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// terminalProgress keeps one line up to date, and clears it when a step ends.
func terminalProgress(out *outlet) func(sandbox.Progress) {
	if !isTerminal(out.file) {
		return nil
	}
	const clearLine = "\r\x1b[K"
	return func(p sandbox.Progress) {
		switch line := fmt.Sprintf("%s%s %.40s: %.1f", clearLine, p.Action, printable.Line(p.Item), mebibytes(p.Done)); {
		case p.Total < 0:
			fmt.Fprint(out, line, " MiB")
		case p.Done < p.Total:
			fmt.Fprintf(out, "%s of %.1f MiB", line, mebibytes(p.Total))
		default:
			fmt.Fprint(out, clearLine)
		}
	}
}

func mebibytes(n int64) float64 { return float64(n) / (1 << 20) }
