package tools

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"github.com/sandbox/sandbox/egress"
)

const (
	maxDenialsKept  = 256
	maxDenialsShown = 10
)

// Denials carries the gateway's refusals to the tools, since programs often do not say which host they
// failed to reach. The zero value is ready to use, and one Denials serves all of a manager's sandboxes.
type Denials struct {
	// mu guards count and recent.
	mu sync.Mutex
	// count is the number of denials so far.
	count int64
	// recent has the latest denials, oldest first, without repeats.
	recent []denial
}

// A denial is one refusal by the gateway.
type denial struct {
	// number is the count of denials when this denial last happened.
	number           int64
	sandbox, message string
}

// Record notes e if it is a denial. Set it as [egress.Options.OnEvent] in the manager's Config.
func (d *Denials) Record(e egress.Event) {
	if e.Kind != egress.Denied {
		return
	}
	refusal := &egress.Denial{Host: e.Host, Port: e.Port, Reason: e.Reason}
	message := escapeControls(fmt.Sprintf("%.*s", maxNote, refusal.Error()))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.count++
	d.recent = slices.DeleteFunc(d.recent, func(old denial) bool {
		return old.sandbox == e.Sandbox && old.message == message
	})
	if len(d.recent) == maxDenialsKept {
		d.recent = d.recent[1:]
	}
	d.recent = append(d.recent, denial{d.count, e.Sandbox, message})
}

// escapeControls returns a guest's text as one line, with all that a terminal would act on escaped.
func escapeControls(text string) string {
	var line strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			line.WriteRune(r)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return line.String()
}

// position returns the number of denials so far, for a later call of report. d may be nil.
func (d *Denials) position() int64 {
	if d == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.count
}

// report adds notes to r about the sandbox's denials that came after the position since. d may be nil.
func (d *Denials) report(r *reply, sandbox string, since int64) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	found := 0
	for _, denied := range d.recent {
		if denied.sandbox != sandbox || denied.number <= since {
			continue
		}
		found++
		if found <= maxDenialsShown {
			r.note("%s", denied.message)
		}
	}
	if found > maxDenialsShown {
		r.note("At least %d more were denied.", found-maxDenialsShown)
	}
	if found > 0 {
		r.note("Trying again will not help, and no tool can change the network policy. " +
			"Do without, or ask the user to allow it.")
	}
}
