package main

import (
	"fmt"
	"os"

	"golang.org/x/term"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/printable"
)

// terminalProgress keeps one line up to date, and clears it when a step ends.
func terminalProgress(out *os.File) func(sandbox.Progress) {
	if !term.IsTerminal(int(out.Fd())) {
		return nil
	}
	const clearLine = "\r\x1b[K"
	return func(p sandbox.Progress) {
		if p.Done >= p.Total {
			fmt.Fprint(out, clearLine)
			return
		}
		fmt.Fprintf(out, "%s%s %.40s: %.1f of %.1f MiB", clearLine, p.Action, printable.Line(p.Item), mebibytes(p.Done), mebibytes(p.Total))
	}
}

func mebibytes(n int64) float64 { return float64(n) / (1 << 20) }
