package mcp

import (
	"slices"
	"sync"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	maxDenialsKept  = 256
	maxDenialsShown = 10
)

// Denials carries the gateway's refusals to servers, since programs often do not say which
// host they failed to reach. The zero value is ready, and one serves all of a manager's sandboxes.
type Denials struct {
	mu     sync.Mutex
	count  int64
	recent []denial // oldest first, and each only once
}

type denial struct {
	number           int64
	sandbox, message string
}

// Record is for [egress.Options.OnEvent], in the manager's Config.
func (d *Denials) Record(e egress.Event) {
	if e.Kind != egress.Denied {
		return
	}
	message := printable.Line((&egress.Denial{Host: e.Host, Port: e.Port, Reason: e.Reason}).Error())
	d.mu.Lock()
	defer d.mu.Unlock()
	d.count++
	d.recent = slices.DeleteFunc(d.recent, func(old denial) bool { return old.sandbox == e.Sandbox && old.message == message })
	d.recent = append(d.recent[max(0, len(d.recent)+1-maxDenialsKept):], denial{d.count, e.Sandbox, message})
}

// mark is a moment, for report.
func (d *Denials) mark() int64 {
	if d == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.count
}

func (d *Denials) report(r *reply, sandbox string, since int64) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	found := 0
	for _, denied := range d.recent {
		if denied.sandbox == sandbox && denied.number > since {
			if found++; found <= maxDenialsShown {
				r.note("%s", denied.message)
			}
		}
	}
	if found > maxDenialsShown {
		r.note("At least %d more were denied.", found-maxDenialsShown)
	}
	if found > 0 {
		r.note("Trying again will not help, and no tool can change the network policy. Do without, or ask the user to allow it.")
	}
}
