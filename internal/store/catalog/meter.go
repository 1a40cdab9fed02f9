package catalog

import (
	"time"

	"github.com/sandbox/sandbox/provider"
)

// Unknown is the total of a step whose size shows only at its end.
const Unknown = -1

const reportEvery = 100 * time.Millisecond

// A Meter reports one step, unless that is over at once.
type Meter struct {
	step     provider.Progress
	report   func(provider.Progress)
	next     time.Time
	reported bool
}

// Meter starts a step.
func (c *Catalog) Meter(action, item string, total int64) *Meter {
	return &Meter{step: provider.Progress{Action: action, Item: item, Total: total}, report: c.report, next: time.Now().Add(reportEvery)}
}

// Add counts bytes.
func (m *Meter) Add(bytes int) {
	if m.step.Done += int64(bytes); time.Now().After(m.next) {
		m.next, m.reported = time.Now().Add(reportEvery), true
		m.report(m.step)
	}
}

// End reports the step as complete.
func (m *Meter) End() {
	if m.step.Total = m.step.Done; m.reported {
		m.report(m.step)
	}
}

// Over counts what is written to w.
func (m *Meter) Over(w provider.TreeWriter) provider.TreeWriter { return metered{w, m} }

type metered struct {
	provider.TreeWriter
	meter *Meter
}

func (m metered) Data(p []byte) error {
	m.meter.Add(len(p))
	return m.TreeWriter.Data(p)
}
