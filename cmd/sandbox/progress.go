package main

import (
	"fmt"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// terminalProgress returns a function that keeps one line of progress up to date, and clears the line when a
// step ends. It returns nil if out is not a terminal.
func terminalProgress(out *outputStream) func(sandbox.Progress) {
	if !isTerminal(out.file) {
		return nil
	}
	const clearLine = "\r\x1b[K"
	return func(p sandbox.Progress) {
		line := fmt.Sprintf("%s%s %.40s: %.1f", clearLine, p.Action, printable.Line(p.Item), mebibytes(p.Done))
		switch {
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
