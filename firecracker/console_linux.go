package firecracker

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	maxConsole = 32 << 10
	shownTail  = 1200

	// consoleRate is in bytes a second. The burst is for a boot that tells all.
	consoleRate  = 64 << 10
	consoleBurst = 1 << 20
)

// A console keeps the end of what the guest's kernel and the monitor print.
type console struct {
	// open ends when nothing more can be printed.
	open context.Context
	tail []byte
}

func readConsole(r io.Reader) *console {
	open, closed := context.WithCancel(context.Background())
	c := &console{open: open}
	go func() {
		defer closed()
		_, _ = io.Copy(c, r) // any error is the end
	}()
	return c
}

func (c *console) Write(p []byte) (int, error) {
	if c.tail = append(c.tail, p...); len(c.tail) > 2*maxConsole {
		c.tail = append(c.tail[:0], c.tail[len(c.tail)-maxConsole:]...)
	}
	return len(p), nil
}

// hasDiskFailed waits for the console's end, and looks for the words of the agent, and of ext4 with errors=panic.
func (c *console) hasDiskFailed() bool {
	<-c.open.Done()
	printed := string(c.tail)
	return strings.Contains(printed, bootconfig.WriteFailure) || strings.Contains(printed, "panic forced after error")
}

// lastWords explains a machine's end, once its monitor has been stopped.
func (c *console) lastWords(monitorLog string) error {
	<-c.open.Done()
	lines := strings.FieldsFunc(string(c.tail), func(r rune) bool { return r == '\n' || r == '\r' })
	parts := []string{"the machine stopped"}
	if c.hasDiskFailed() {
		parts[0] += " because the host's disk is full or has failed"
	}
	if monitorLog != "" {
		parts = append(parts, monitorLog)
	}
	// A stack trace would push these out of the tail.
	for _, line := range lines {
		if len(parts) < 5 && (strings.Contains(line, "Kernel panic") || strings.HasPrefix(line, "sandbox-agent:")) {
			parts = append(parts, printable.Line(line))
		}
	}
	tail := strings.Join(lines, " | ")
	if tail == "" {
		return errors.New(strings.Join(append(parts, "its console is empty"), "; "))
	}
	return errors.New(strings.Join(append(parts, "its console ends: "+printable.Line(tail[max(0, len(tail)-shownTail):])), "; "))
}
