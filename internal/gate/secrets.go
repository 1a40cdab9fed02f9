package gate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
)

// A gate knows two kinds of secret. An egress secret is the policy's: the guest has only its placeholder, and the
// gateway puts the value in. A command secret's real value is given to one command, which marks the sandbox.

// MaxCommandSecrets bounds the different values that commands are given, since every save looks for each.
const MaxCommandSecrets = 256

// ErrTooManySecrets is a command that would pass MaxCommandSecrets.
var ErrTooManySecrets = fmt.Errorf("%w: a sandbox's commands may be given %d different values of secrets",
	provider.ErrLimit, MaxCommandSecrets)

// remaskInterval is well below the number of values that a log remembers.
const remaskInterval = 512

// ReadCommandSecrets returns the values of a command's secrets. It has the log mask
// those, and the values of those among the command's variables whose names say that they are secret.
func (g *Gate) ReadCommandSecrets(
	ctx context.Context, sources map[string]egress.Source, env map[string]string,
) (map[string]string, error) {
	if g.log != nil {
		g.log.HideCommandEnv(env)
	}
	values := map[string]string{}
	for name, source := range sources {
		value, err := egress.Secret{Name: name, Source: source}.Value(ctx)
		if err != nil {
			return nil, err
		}
		values[name] = value
		g.mask(value)
	}
	return values, nil
}

// AddCommandSecrets notes that values are about to enter the guest. It calls journal with them noted, so that another
// process can look for them after a crash, and forgets them again if that fails. It is called within
// [lifecycle.Machine.Exclusive], so that no snapshot which has checked the mark is still being taken.
func (g *Gate) AddCommandSecrets(values map[string]string, journal func() error) error {
	before := g.givenToCommands()
	added := map[string][]string{}
	for name, value := range values {
		if !slices.Contains(before[name], value) {
			added[name] = []string{value}
		}
	}
	after := concatValues(before, added)
	count := 0
	for _, known := range after {
		count += len(known)
	}
	if count > MaxCommandSecrets {
		return ErrTooManySecrets
	}

	g.setCommandSecrets(after)
	if err := journal(); err != nil {
		g.setCommandSecrets(before)
		return err
	}
	g.description.Update(func(d *description.Sandbox) { d.Marked, d.Settings.HadSecrets = true, true })
	return nil
}

func (g *Gate) givenToCommands() map[string][]string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.commandSecrets
}

func (g *Gate) setCommandSecrets(values map[string][]string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.commandSecrets = values
}

// concatValues returns a new map with the values that either has for each name.
func concatValues(a, b map[string][]string) map[string][]string {
	all := map[string][]string{}
	maps.Copy(all, a)
	for name, values := range b {
		all[name] = slices.Concat(all[name], values)
	}
	return all
}

// MayHoldCommandSecret reports whether the guest, or one that it was copied from, was given a command secret.
func (g *Gate) MayHoldCommandSecret() bool {
	return g.description.Get().Marked || len(g.givenToCommands()) > 0
}

// KnownSecrets returns, by name, the values that a scan is to look for: those of the egress secrets, and those
// together with the command secrets. Values that a source gave earlier count, so one that rotates hides nothing.
func (g *Gate) KnownSecrets(ctx context.Context) (egressOnly, all map[string][]string) {
	g.readEverySource(ctx)
	egressOnly = g.seen.byName()
	return egressOnly, concatValues(g.givenToCommands(), egressOnly)
}

// SecretsInGuest returns the values that the guest is known to have had.
func (g *Gate) SecretsInGuest() map[string][]string {
	return concatValues(g.givenToCommands(), g.seen.pinned())
}

// FoundInGuest says that a scan has found an egress secret, whose values must then never be forgotten.
func (g *Gate) FoundInGuest(name string) { g.seen.pin(name) }

// RequireSecretsKnown refuses a snapshot that cannot be scanned, because a secret's source has never given a value.
// It is not for saves: to refuse one would lose files, over a value that the sandbox has never handled.
func (g *Gate) RequireSecretsKnown(ctx context.Context) error {
	isUnseen := func(secret egress.Secret) bool { return !g.seen.has(secret.Name) }
	if !slices.ContainsFunc(credentialsOf(g.description.Get().Egress), isUnseen) {
		return nil
	}
	if unknown := g.readEverySource(ctx); len(unknown) > 0 {
		return fmt.Errorf("%w, for all that can be told: %w; restore its source, or take it out of the policy",
			errs.ErrSecret, errors.Join(unknown...))
	}
	return nil
}

// readEverySource notes the present value of each egress secret.
// It returns the errors of the sources that have never given one.
func (g *Gate) readEverySource(ctx context.Context) (unknown []error) {
	// A source that hangs must not use up the time that a last save has.
	ctx, cancel := context.WithTimeout(ctx, g.opts.SourceTimeout)
	defer cancel()
	for _, secret := range credentialsOf(g.description.Get().Egress) {
		if secret.Source == nil { // it is not bound yet
			continue
		}
		value, err := secret.Value(ctx)
		if err == nil {
			g.noteSecret(secret.Name, value)
		} else if !g.seen.has(secret.Name) {
			unknown = append(unknown, err)
		}
	}
	return unknown
}

// watchSecrets notes the values of a policy's secrets from now on. It returns the policy for the gateway,
// in which each source that is a function also notes every value that it gives.
func (g *Gate) watchSecrets(p egress.Policy) egress.Policy {
	p.Secrets, p.Brokers = slices.Clone(p.Secrets), slices.Clone(p.Brokers)
	readers := make([]func(context.Context), len(p.Secrets))
	for i, secret := range p.Secrets {
		p.Secrets[i].Source, readers[i] = g.watchSource(secret)
	}
	for i, broker := range p.Brokers {
		var read func(context.Context)
		p.Brokers[i].Source, read = g.watchSource(egress.Secret{Name: broker.Name, Source: broker.Source})
		readers = append(readers, read)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.secretReaders = readers
	return p
}

// watchSource returns the source that the gateway is to use for a secret, and a function that notes its present value.
func (g *Gate) watchSource(secret egress.Secret) (egress.Source, func(context.Context)) {
	var hasGivenValue atomic.Bool
	readAndNote := func(ctx context.Context) (string, error) {
		value, err := secret.Value(ctx)
		if err == nil {
			g.noteSecret(secret.Name, value)
			hasGivenValue.Store(true)
		}
		return value, err
	}
	// A function may be slow, or mint a value at each call, so the gate itself calls it only until it has one.
	_, isFunc := secret.Source.(egress.Func)
	read := func(ctx context.Context) {
		if !isFunc || !hasGivenValue.Load() {
			_, _ = readAndNote(ctx) // a secret that has no value cannot be given away
		}
	}
	if isFunc {
		return egress.Func(readAndNote), read
	}
	read(context.Background())
	return secret.Source, read
}

// credentialsOf returns a policy's secrets, and its brokers' sources in the same form.
func credentialsOf(p egress.Policy) []egress.Secret {
	all := slices.Clone(p.Secrets)
	for _, broker := range p.Brokers {
		all = append(all, egress.Secret{Name: broker.Name, Source: broker.Source})
	}
	return all
}

// readPolicySecrets has the log mask the present values of the policy's secrets.
func (g *Gate) readPolicySecrets(ctx context.Context) {
	g.mu.Lock()
	readers := g.secretReaders
	g.mu.Unlock()
	for _, read := range readers {
		read(ctx)
	}
}

// noteSecret keeps an egress secret's value out of later saves and records.
func (g *Gate) noteSecret(name, value string) {
	g.seen.add(name, value)
	g.mask(value)
}

// mask keeps a value out of later records. A log remembers only the values that were last used,
// so the command secrets are masked again before a source that keeps changing can push them out.
func (g *Gate) mask(value string) {
	if g.log == nil {
		return
	}
	g.log.Hide(value)
	g.mu.Lock()
	g.maskCount++
	isDue := g.maskCount%remaskInterval == 0
	g.mu.Unlock()
	if isDue {
		g.maskAll(g.givenToCommands())
	}
}

func (g *Gate) maskAll(secrets map[string][]string) {
	for _, values := range secrets {
		for _, value := range values {
			g.log.Hide(value)
		}
	}
}

// withoutInherited applies [Options.MaskInherited] to each text in the records that the guest or a caller may choose.
func (g *Gate) withoutInherited(records ...audit.Record) []audit.Record {
	mask := g.opts.MaskInherited
	if mask == nil {
		return records
	}
	for i := range records {
		r := &records[i]
		r.Args = slices.Clone(r.Args)
		for j, arg := range r.Args {
			r.Args[j] = mask(arg)
		}
		for _, text := range []*string{
			&r.Op, &r.Dir, &r.User, &r.Path, &r.Source, &r.Target, &r.Host, &r.Model, &r.Reason,
			&r.Outcome.Error, &r.Outcome.Model,
		} {
			*text = mask(*text)
		}
	}
	return records
}

// SuspectedSecrets returns the values that the log masks because of a name or a shape, for a copy of the sandbox to
// mask too.
func (g *Gate) SuspectedSecrets() [][]byte {
	if g.log == nil {
		return nil
	}
	return g.log.Guessed()
}

// MaskSuspected takes the result of another gate's SuspectedSecrets.
func (g *Gate) MaskSuspected(values [][]byte) {
	if g.log != nil {
		g.log.HideGuessed(values)
	}
}
