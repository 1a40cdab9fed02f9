package sandbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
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
		if err := b.journalSecrets(late); err != nil { // so that another process can look for them in its files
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

// knownSecrets includes the values that sources gave earlier, so one that fails or rotates hides nothing.
func (b *box) knownSecrets(ctx context.Context) knownSecrets {
	b.readSecrets(ctx)
	known := knownSecrets{outside: b.seen.byName()}
	known.all, _ = b.lateWith(nil)
	for name, values := range known.outside {
		known.all[name] = slices.Concat(known.all[name], values)
	}
	return known
}

// readSecrets notes the present value of each egress secret. It returns why those that have never had one do not.
func (b *box) readSecrets(ctx context.Context) (unknown []error) {
	// A source that hangs must not use up the time that a last save has.
	ctx, cancel := context.WithTimeout(ctx, min(b.shared.cfg.KillGrace, b.shared.cfg.SaveTimeout/4))
	defer cancel()
	policy, _ := b.currentPolicy()
	for _, secret := range policy.Secrets {
		if secret.Source == nil { // it is not bound yet
			continue
		}
		value, err := secret.Value(ctx)
		if err == nil {
			b.noteSecret(secret.Name, value)
		} else if !b.seen.has(secret.Name) {
			unknown = append(unknown, err)
		}
	}
	return unknown
}

// requireSecretsKnown refuses a snapshot that cannot be scanned, because a secret's source has never given a value.
// It is not for saves: to refuse one would lose files, over a value that the sandbox has never handled.
func (b *box) requireSecretsKnown(ctx context.Context) error {
	policy, _ := b.currentPolicy()
	isUnseen := func(secret egress.Secret) bool { return !b.seen.has(secret.Name) }
	if !slices.ContainsFunc(policy.Secrets, isUnseen) {
		return nil
	}
	if unknown := b.readSecrets(ctx); len(unknown) > 0 {
		return fmt.Errorf("%w, for all that can be told: %w; restore its source, or take it out of the policy",
			ErrSecret, errors.Join(unknown...))
	}
	return nil
}

// A secretError lists the files that a snapshot was refused for.
type secretError struct {
	paths []string
	text  string
}

func (e *secretError) Error() string { return ErrSecret.Error() + ": " + e.text }
func (e *secretError) Unwrap() error { return ErrSecret }

func (r *reading) refusalOf(scanner *catalog.Scanner) error {
	const shown = 5
	if len(scanner.Findings) == 0 {
		return nil
	}
	refusal := new(secretError)
	var texts []string
	for i, f := range scanner.Findings {
		r.box.seen.pin(f.Secret)
		if refusal.paths = append(refusal.paths, f.Path); i < shown {
			texts = append(texts, fmt.Sprintf("%s is in %.256q", f.Secret, scanner.Mask(f.Path)))
		} else if i == shown {
			texts = append(texts, "and more")
		}
	}
	r.box.journalFoundSecrets()
	refusal.text = strings.Join(texts, ", ")
	return refusal
}

// journalFoundSecrets keeps a salvage by another process from storing what a save has just been refused for.
func (b *box) journalFoundSecrets() {
	// A name that is only being tried, as by SetPersistence, must not get into the journal.
	if b.journaled.last == nil || !slices.Equal(b.names(), b.journaled.names) {
		return
	}
	if err := b.journalSecrets(b.late); err != nil {
		b.shared.cfg.Logger.Warn("cannot update a sandbox's journal", "id", b.info.ID, "error", err)
	}
}

func (r *reading) refuseFindings() error { return r.refusalOf(r.scanner) }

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
