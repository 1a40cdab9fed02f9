package audit

import (
	"crypto"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// The errors of verification. Test for them with [errors.Is].
var (
	// ErrTampered reports a bundle or a log that is not what its key signed.
	ErrTampered = errors.New(errorPrefix + "the record has been tampered with")
	// ErrTruncated reports a bundle that is intact as far as it goes, but lacks its end. The file of a log that is open,
	// or whose writer crashed, also lacks its end: export the log instead of copying the file.
	ErrTruncated = errors.New(errorPrefix + "the record is cut short")
	// ErrUntrusted reports a bundle that has a signature by a key outside [Trust.Keys].
	ErrUntrusted = errors.New(errorPrefix + "the record is signed by a key that is not trusted")
)

// maxDistinct bounds the keys, and the ways of tracing, that a report lists.
const maxDistinct = 256

// Trust is what a verifier knows apart from the bundle.
type Trust struct {
	// Keys, if there are any, must include each key that signed the bundle. Without Keys,
	// anyone could have made the bundle, and [Report.Trusted] is false.
	Keys []crypto.PublicKey
	// Head, if set, is a head that was kept apart from the bundle. The bundle must contain it.
	Head Head
}

// A Report sums up a bundle that has been verified.
type Report struct {
	// Head covers the whole bundle.
	Head Head `json:"head"`
	// Keys are the fingerprints of the keys that signed: the SHA-256 of each in PKIX.
	Keys    []string `json:"keys"`
	Trusted bool     `json:"trusted"`
	// Parent is set if the sandbox began as a copy of another.
	Parent Head `json:"parent,omitzero"`

	From time.Time `json:"from"`
	To   time.Time `json:"to"`
	// Ended is false if the sandbox was running when the bundle was exported.
	Ended bool `json:"ended"`
	// Gaps counts the places where the log says that something is missing, Crashes included.
	Gaps    int64 `json:"gaps"`
	Crashes int64 `json:"crashes"`
	// Denials includes repeats.
	Denials   int64 `json:"denials"`
	Processes int64 `json:"processes"`
	// Attempts counts the calls to start a program that failed, or whose program could not be reported.
	Attempts int64     `json:"attempts"`
	Tracing  []Tracing `json:"tracing"`
	Tokens   Tokens    `json:"tokens"`
}

// Verify checks a bundle, and sums it up. The memory that it takes does not grow with the bundle.
func Verify(bundle io.Reader, trust Trust) (Report, error) { return Read(bundle, trust, nil) }

// Read is like [Verify], and also passes each record to visit, if visit is not nil. Do not
// trust the records until Read has returned without an error.
func Read(bundle io.Reader, trust Trust, visit func(Record) error) (Report, error) {
	var trusted []key
	for _, public := range trust.Keys {
		k, err := newKey(public)
		if err != nil {
			return Report{}, err
		}
		trusted = append(trusted, k)
	}
	report := Report{Trusted: len(trusted) > 0}
	hasHead := trust.Head == Head{}
	s := scan{
		onKey: func(k key) error {
			if report.Trusted && !slices.ContainsFunc(trusted, k.equal) {
				return fmt.Errorf("%w: %s", ErrUntrusted, k.fingerprint())
			}
			return addDistinct(&report.Keys, k.fingerprint())
		},
		onRecord: func(r Record) error {
			if err := report.add(r); err != nil || visit == nil {
				return err
			}
			return visit(r)
		},
		onSeal: func(h Head) { hasHead = hasHead || h == trust.Head },
	}
	if err := s.run(bundle); err != nil {
		return Report{}, err
	}
	if !hasHead {
		return Report{}, explainMissingHead(s.at, trust.Head)
	}
	report.Head = s.sealed.head
	return report, nil
}

// explainMissingHead returns the error for an intact bundle that stops at end, and does not contain head.
func explainMissingHead(end position, head Head) error {
	switch {
	case head.Log != end.log:
		return fmt.Errorf("%w: the bundle is of log %s, and the head is of log %.64q", ErrTampered, end.log, head.Log)
	case head.Records > end.records:
		return fmt.Errorf("%w: the bundle has %d records, and the head covers %d",
			ErrTruncated, end.records, head.Records)
	}
	return fmt.Errorf("%w: the bundle's first %d records are not those that the head covers", ErrTampered, head.Records)
}

// addDistinct appends item to list unless list has it, and fails if list then exceeds maxDistinct.
func addDistinct[T comparable](list *[]T, item T) error {
	if !slices.Contains(*list, item) {
		*list = append(*list, item)
	}
	if len(*list) > maxDistinct {
		return fmt.Errorf("%w: the bundle has more than %d keys, or ways of tracing", provider.ErrLimit, maxDistinct)
	}
	return nil
}

// add counts r in the report.
func (p *Report) add(r Record) error {
	if r.Seq == 1 {
		p.From = r.Time
	}
	if p.Parent == (Head{}) {
		p.Parent = r.Run.Parent
	}
	p.To = r.Time
	p.Ended = r.Kind == End
	switch {
	case r.Verdict == Denied:
		p.Denials++
	case r.Kind == Repeat:
		p.Denials += r.Count
	case r.Kind == Process:
		p.Processes++
		p.Attempts += r.Count
	case r.Kind == Attempt:
		p.Attempts += r.Count
	case r.Kind == Gap:
		p.Gaps++
		if r.Op == Crash {
			p.Crashes++
		}
	case r.Kind == Done:
		p.Tokens.add(r.Outcome.Tokens)
	case r.Run.Tracing != Tracing{}:
		if t := r.Run.Tracing; len(t.Observer)+len(t.Coverage)+len(t.Detail) > maxText {
			return fmt.Errorf("%w: record %d has too much text", ErrTampered, r.Seq)
		}
		return addDistinct(&p.Tracing, r.Run.Tracing)
	}
	return nil
}

// add adds the counts in more to t.
func (t *Tokens) add(more Tokens) {
	t.Input += more.Input
	t.Cached += more.Cached
	t.Output += more.Output
	t.Estimated = t.Estimated || more.Estimated
}
