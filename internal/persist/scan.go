package persist

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
)

// A secretSource tells a save which secrets to look for.
type secretSource interface {
	// values is as [Secrets.KnownSecrets].
	values(context.Context) (egressOnly, all map[string][]string)
	// fingerprints stand in for values that this process never had.
	fingerprints() catalog.Fingerprints
	// noteFindings is told what a scan has found.
	noteFindings([]catalog.Finding)
	// mayBeInGuest reports whether the guest's files may hold a secret.
	mayBeInGuest() bool
}

// liveSecrets is the secretSource of a sandbox's own process.
type liveSecrets struct{ sandbox *Sandbox }

func (l liveSecrets) values(ctx context.Context) (egressOnly, all map[string][]string) {
	return l.sandbox.secrets.KnownSecrets(ctx)
}

func (l liveSecrets) fingerprints() catalog.Fingerprints { return l.sandbox.origin.Inherited }

func (l liveSecrets) mayBeInGuest() bool {
	s := l.sandbox
	return s.description.Get().Marked || len(s.secrets.SecretsInGuest()) > 0 || len(s.origin.Inherited.Prints) > 0
}

// noteFindings keeps a salvage by another process from storing what a save has just been refused for.
func (l liveSecrets) noteFindings(findings []catalog.Finding) {
	s := l.sandbox
	for _, f := range findings {
		s.secrets.FoundInGuest(f.Secret)
	}
	// A name that is only being tried, as by SetPersistence, must not get into the journal.
	if s.journal.written == nil || !slices.Equal(s.names(), s.journal.names) {
		return
	}
	if err := s.WriteJournal(); err != nil {
		s.warnOfJournal(err)
	}
}

// journaledSecrets is the secretSource of a recovery, which has only the journal's fingerprints.
type journaledSecrets struct{ prints catalog.Fingerprints }

func (journaledSecrets) values(context.Context) (_, _ map[string][]string) { return nil, nil }

func (j journaledSecrets) fingerprints() catalog.Fingerprints { return j.prints }

func (journaledSecrets) noteFindings([]catalog.Finding) {}

func (j journaledSecrets) mayBeInGuest() bool { return len(j.prints.Prints) > 0 }

// A secretError lists the files that a snapshot was refused for.
type secretError struct {
	paths []string
	text  string
}

func (e *secretError) Error() string { return errs.ErrSecret.Error() + ": " + e.text }
func (e *secretError) Unwrap() error { return errs.ErrSecret }

// refuseFindings returns a *secretError if the scanner has found anything.
func (r *saveTx) refuseFindings(scanner *catalog.Scanner) error {
	const shown = 5
	if len(scanner.Findings) == 0 {
		return nil
	}
	r.secrets.noteFindings(scanner.Findings)
	var paths, texts []string
	for i, f := range scanner.Findings {
		paths = append(paths, f.Path)
		if i < shown {
			texts = append(texts, fmt.Sprintf("%s is in %.256q", f.Secret, scanner.Mask(f.Path)))
		}
	}
	if len(paths) > shown {
		texts = append(texts, "and more")
	}
	return &secretError{paths, strings.Join(texts, ", ")}
}

// scanUnchanged covers the part of a layer that the guest did not change, which may
// come from a sandbox with other secrets. A lower tree that is clean is read only once.
func (r *saveTx) scanUnchanged(ctx context.Context, dir string, lower, result objects.Ref) error {
	if len(r.allSecrets) == 0 || lower.IsZero() || r.omit != nil {
		return nil
	}
	key := sha256.Sum256(fmt.Append(nil, lower, r.allSecrets))
	if r.scanned[key] {
		return nil
	}
	trial := catalog.NewScanner(r.allSecrets)
	if err := r.tx.WriteTree(ctx, lower, "scan", trial.Over(dir, nil)); err != nil {
		return err
	}
	if len(trial.Findings) == 0 {
		r.scanned[key] = true
		return nil
	}
	// The guest may have deleted or replaced those files.
	return r.tx.WriteTree(ctx, result, "scan", r.filter(dir, r.scanner.Over(dir, nil)))
}
