package sandbox

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/objects"
)

// maxLateValues bounds those that commands are given, since every save looks for each.
const maxLateValues = 256

var errTooManySecrets = fmt.Errorf("%w: a sandbox's commands may be given %d different values of secrets", ErrLimit, maxLateValues)

var errMarked = fmt.Errorf("%w: a command was given one, so the memory may hold it; take the files alone, or set EvenIfMarked", ErrSecret)

// readLate returns the values of a command's secrets, which the log is then never to hold.
func (b *box) readLate(ctx context.Context, sources map[string]egress.Source) (map[string]string, error) {
	values := map[string]string{}
	for name, source := range sources {
		value, err := egress.Secret{Name: name, Source: source}.Value(ctx)
		if err != nil {
			return nil, err
		}
		if values[name] = value; b.log != nil {
			b.log.Hide(value)
			b.keepLateHidden()
		}
	}
	return values, nil
}

// mark notes that values are about to enter the guest.
func (b *box) mark(ctx context.Context, values map[string]string) error {
	if len(values) == 0 {
		return nil
	}
	// In turn, so that no snapshot which has checked the mark is still being taken.
	return b.inTurn(ctx, Ephemeral, func(context.Context) error {
		late, count := b.lateWith(values)
		if count > maxLateValues {
			return errTooManySecrets
		}
		if err := journalNote.Remove(b.lease); err != nil { // another process could not look for them in its files
			return err
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		b.info.Marked, b.late = true, late
		return nil
	})
}

func (b *box) lateWith(values map[string]string) (late map[string][]string, count int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	late = maps.Clone(b.late)
	for name, value := range values {
		if !slices.Contains(late[name], value) {
			late[name] = slices.Concat(late[name], []string{value})
		}
	}
	for _, known := range late {
		count += len(known)
	}
	return late, count
}

// knownSecrets are values by name.
type knownSecrets struct {
	// outside were never to enter the guest, and all includes those that were.
	outside, all map[string][]string
}

func (b *box) knownSecrets(ctx context.Context) knownSecrets {
	b.mu.Lock()
	secrets, known := b.spec.Egress.Secrets, knownSecrets{outside: map[string][]string{}, all: maps.Clone(b.late)}
	b.mu.Unlock()
	for _, secret := range secrets {
		if value, err := secret.Value(ctx); err == nil { // one that has no value cannot be found
			known.outside[secret.Name] = []string{value}
			known.all[secret.Name] = slices.Concat(known.all[secret.Name], []string{value})
		}
	}
	return known
}

// A secretError lists the files that a snapshot was refused for.
type secretError struct {
	paths []string
	text  string
}

func (e *secretError) Error() string { return ErrSecret.Error() + ": " + e.text }
func (e *secretError) Unwrap() error { return ErrSecret }

func refusalOf(scanner *catalog.Scanner) error {
	const shown = 5
	if len(scanner.Findings) == 0 {
		return nil
	}
	refusal := new(secretError)
	var texts []string
	for i, f := range scanner.Findings {
		if refusal.paths = append(refusal.paths, f.Path); i < shown {
			texts = append(texts, fmt.Sprintf("%s is in %.256q", f.Secret, scanner.Mask(f.Path)))
		} else if i == shown {
			texts = append(texts, "and more")
		}
	}
	refusal.text = strings.Join(texts, ", ")
	return refusal
}

func (r *reading) refuseFindings() error { return refusalOf(r.scanner) }

// scanInherited covers the part of a layer that the guest did not change, which may
// come from a sandbox with other secrets. A lower tree that is clean is read once.
func (r *reading) scanInherited(ctx context.Context, dir string, lower, result objects.Ref) error {
	if len(r.secrets.all) == 0 || lower.IsZero() || r.isLastResort {
		return nil
	}
	key := sha256.Sum256(fmt.Append(nil, lower, r.secrets.all))
	if r.box.clean[key] {
		return nil
	}
	trial := catalog.NewScanner(r.secrets.all)
	if err := r.WriteTree(ctx, lower, "scan", trial.Over(dir, nil)); err != nil {
		return err
	}
	if r.box.clean[key] = len(trial.Findings) == 0; r.box.clean[key] {
		return nil
	}
	return r.WriteTree(ctx, result, "scan", r.omitting(dir, r.scanner.Over(dir, nil)))
}
