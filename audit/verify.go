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

// Test for these with [errors.Is].
var (
	// ErrTampered is a bundle or a log that is not what its key signed.
	ErrTampered = errors.New("the record has been tampered with")
	// ErrTruncated is a bundle that is sound as far as it goes, but lacks its end. The
	// file of a log that is open, or whose writer crashed, is so too: export it instead.
	ErrTruncated = errors.New("the record is cut short")
	// ErrUntrusted is a bundle that has a signature by some other key.
	ErrUntrusted = errors.New("the record is signed by a key that is not trusted")
)

// maxDistinct bounds the keys, and the ways of tracing, that a report lists.
const maxDistinct = 256

// Trust is what a verifier knows beside the bundle.
type Trust struct {
	// Keys, if there are any, must include each that signed. Without them,
	// anyone could have made the bundle, and [Report.Trusted] is false.
	Keys []crypto.PublicKey
	// Head, if set, was kept apart from the bundle, and must be in it.
	Head Head
}

// A Report sums up a bundle that has been verified.
type Report struct {
	// Head covers all of it.
	Head Head `json:"head"`
	// Keys are the fingerprints of those that signed: the SHA-256 of each in PKIX.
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
	// Attempts are calls to start a program that failed, or that started one unseen.
	Attempts int64     `json:"attempts"`
	Tracing  []Tracing `json:"tracing"`
	Tokens   Tokens    `json:"tokens"`
}

// Verify checks a bundle, in flat memory.
func Verify(bundle io.Reader, trust Trust) (Report, error) { return Read(bundle, trust, nil) }

// Read is [Verify] that also passes each record to visit, if that is not nil. The
// records are not to be believed until it has returned without an error.
func Read(bundle io.Reader, trust Trust, visit func(Record) error) (Report, error) {
	var trusted []key
	for _, public := range trust.Keys {
		k, err := newKey(public)
		if err != nil {
			return Report{}, err
		}
		trusted = append(trusted, k)
	}
	report, hasHead := Report{Trusted: len(trusted) > 0}, trust.Head == Head{}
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
	switch err := s.run(bundle); {
	case err != nil:
		return Report{}, err
	case hasHead:
		report.Head = s.sealed.head
		return report, nil
	case trust.Head.Log != s.at.log:
		return Report{}, fmt.Errorf("%w: it is of log %s, and the head is of log %.64q", ErrTampered, s.at.log, trust.Head.Log)
	case trust.Head.Records > s.at.records:
		return Report{}, fmt.Errorf("%w: it has %d records, and the head covers %d", ErrTruncated, s.at.records, trust.Head.Records)
	}
	return Report{}, fmt.Errorf("%w: its first %d records are not those that the head covers", ErrTampered, trust.Head.Records)
}

func addDistinct[T comparable](list *[]T, item T) error {
	if !slices.Contains(*list, item) {
		*list = append(*list, item)
	}
	if len(*list) > maxDistinct {
		return fmt.Errorf("%w: the bundle has more than %d keys, or ways of tracing", provider.ErrLimit, maxDistinct)
	}
	return nil
}

func (p *Report) add(r Record) error {
	if r.Seq == 1 {
		p.From = r.Time
	}
	if p.Parent == (Head{}) {
		p.Parent = r.Run.Parent
	}
	p.To, p.Ended = r.Time, r.Kind == End
	switch t := r.Outcome.Tokens; {
	case r.Verdict == Denied:
		p.Denials++
	case r.Kind == Repeat:
		p.Denials += r.Count
	case r.Kind == Process:
		p.Processes, p.Attempts = p.Processes+1, p.Attempts+r.Count
	case r.Kind == Attempt:
		p.Attempts += r.Count
	case r.Kind == Gap:
		if p.Gaps++; r.Op == Crash {
			p.Crashes++
		}
	case r.Kind == Done:
		p.Tokens = Tokens{p.Tokens.Input + t.Input, p.Tokens.Cached + t.Cached, p.Tokens.Output + t.Output, p.Tokens.Estimated || t.Estimated}
	case r.Run.Tracing != Tracing{}:
		if t := r.Run.Tracing; len(t.Observer)+len(t.Coverage)+len(t.Detail) > maxText {
			return fmt.Errorf("%w: record %d has too much text", ErrTampered, r.Seq)
		}
		return addDistinct(&p.Tracing, r.Run.Tracing)
	}
	return nil
}
