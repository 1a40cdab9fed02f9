package catalog

import (
	"time"

	"github.com/sandbox/sandbox/provider"
)

// Unknown is the total of a step whose size is not known until it ends.
const Unknown = -1

const reportEvery = 100 * time.Millisecond

// A Meter reports the progress of one step, at most once in reportEvery. A shorter step is not reported at all.
type Meter struct {
	step     provider.Progress
	report   func(provider.Progress)
	next     time.Time
	reported bool
}

// Meter returns the meter for a new step of total bytes.
func (c *Catalog) Meter(action, item string, total int64) *Meter {
	return &Meter{
		step:   provider.Progress{Action: action, Item: item, Total: total},
		report: c.report,
		next:   time.Now().Add(reportEvery),
	}
}

// Add counts bytes as done, and reports the progress if a report is due.
func (m *Meter) Add(bytes int) {
	m.step.Done += int64(bytes)
	if time.Now().After(m.next) {
		m.next = time.Now().Add(reportEvery)
		m.reported = true
		m.report(m.step)
	}
}

// End reports the step as complete, if the step has been reported before.
func (m *Meter) End() {
	m.step.Total = m.step.Done
	if m.reported {
		m.report(m.step)
	}
}

// Over returns a writer that passes everything on to w, and counts the files' contents.
func (m *Meter) Over(w provider.TreeWriter) provider.TreeWriter { return metered{w, m} }

// metered is the [provider.TreeWriter] that [Meter.Over] returns.
type metered struct {
	provider.TreeWriter
	meter *Meter
}

func (m metered) Data(p []byte) error {
	m.meter.Add(len(p))
	return m.TreeWriter.Data(p)
}
