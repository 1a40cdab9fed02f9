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
	// maxConsole is how many bytes of the console's end are kept at least, and shownTail how many an error shows.
	maxConsole = 32 << 10
	shownTail  = 1200

	// consoleRate is how many bytes a guest may print in a second. consoleBurst allows for a verbose boot.
	consoleRate  = 64 << 10
	consoleBurst = 1 << 20
)

// A console keeps the end of what the guest's kernel and the monitor print.
type console struct {
	// open ends when nothing more can be printed. tail may be read only after that.
	open context.Context
	tail []byte
}

// readConsole reads r in the background, until r ends.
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
	c.tail = append(c.tail, p...)
	if len(c.tail) > 2*maxConsole {
		c.tail = append(c.tail[:0], c.tail[len(c.tail)-maxConsole:]...)
	}
	return len(p), nil
}

// hasDiskFailed waits for the console's end, and reports whether the machine stopped because of a failed write. It
// looks for the agent's message, and for that of ext4 with errors=panic.
func (c *console) hasDiskFailed() bool {
	<-c.open.Done()
	printed := string(c.tail)
	return strings.Contains(printed, bootconfig.WriteFailure) || strings.Contains(printed, "panic forced after error")
}

// stopReason waits for the console's end, and returns an error that explains why the machine stopped.
func (c *console) stopReason(monitorLog string) error {
	<-c.open.Done()
	lines := strings.FieldsFunc(string(c.tail), func(r rune) bool { return r == '\n' || r == '\r' })
	parts := []string{"the machine stopped"}
	if c.hasDiskFailed() {
		parts[0] += " because the host's disk is full or has failed"
	}
	if monitorLog != "" {
		parts = append(parts, monitorLog)
	}
	// A stack trace would push the lines that give the cause out of the tail, so those are quoted first.
	for _, line := range lines {
		if len(parts) < 5 && (strings.Contains(line, "Kernel panic") || strings.HasPrefix(line, "sandbox-agent:")) {
			parts = append(parts, printable.Line(line))
		}
	}
	tail := strings.Join(lines, " | ")
	if tail == "" {
		parts = append(parts, "the console is empty")
	} else {
		parts = append(parts, "the console ends: "+printable.Line(tail[max(0, len(tail)-shownTail):]))
	}
	return errors.New(strings.Join(parts, "; "))
}
