package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/snapshot"
)

// settings are what a name keeps of its spec. They are in its head, and in no snapshot.
type settings struct {
	Isolation          Isolation         `json:"isolation"`
	Persistence        Persistence       `json:"persistence"`
	Provider           string            `json:"provider,omitzero"`
	Require            []Feature         `json:"require,omitempty"`
	Image              string            `json:"image"`
	User               string            `json:"user,omitzero"`
	Dir                string            `json:"dir,omitzero"`
	Limits             Limits            `json:"limits"`
	GPUs               int               `json:"gpus,omitzero"`
	Lifetime           time.Duration     `json:"lifetime,omitzero"`
	IdleTimeout        time.Duration     `json:"idleTimeout,omitzero"`
	Labels             map[string]string `json:"labels,omitempty"`
	Binds              []Bind            `json:"binds,omitempty"`
	Mounts             []Mount           `json:"mounts,omitempty"`
	AllowNewPrivileges bool              `json:"allowNewPrivileges,omitzero"`
	// Env's values need not be text.
	Env     map[string][]byte `json:"env,omitempty"`
	Gateway []byte            `json:"gateway,omitempty"`
	Log     string            `json:"log,omitzero"`
	// From is the snapshot that the sandbox was created from.
	From snapshot.ID `json:"from,omitzero"`
}

func (b *box) settings() (s settings, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	spec := b.spec
	s = settings{
		Isolation: spec.Isolation, Persistence: spec.Persistence, Provider: spec.Provider, Require: spec.Require,
		Image: spec.Image, User: spec.User, Dir: spec.Dir, Limits: spec.Limits, GPUs: spec.GPUs, Lifetime: spec.Lifetime,
		IdleTimeout: spec.IdleTimeout, Labels: spec.Labels, Binds: spec.Binds, AllowNewPrivileges: spec.AllowNewPrivileges, Env: map[string][]byte{},
		Log: b.info.Log, From: b.createdFrom,
	}
	for name, value := range spec.Env {
		s.Env[name] = []byte(value)
	}
	for _, m := range b.mounts {
		s.Mounts = append(s.Mounts, m.Mount)
	}
	if b.identity != nil {
		s.Gateway, err = b.identity.MarshalBinary()
	}
	return s, err
}

// identity is nil if the sandbox had no gateway.
func (s settings) identity() (*egress.Identity, error) {
	if s.Gateway == nil {
		return nil, nil
	}
	identity := new(egress.Identity)
	return identity, identity.UnmarshalBinary(s.Gateway)
}

func (s settings) env() map[string]string {
	env := map[string]string{}
	for name, value := range s.Env {
		env[name] = string(value)
	}
	return env
}

// with returns the settings as a spec, under the fields of changes that are set.
func (s settings) with(changes Spec) (Spec, error) {
	spec := changes.clone()
	spec.Persistence, spec.Image = cmp.Or(spec.Persistence, s.Persistence), cmp.Or(spec.Image, s.Image)
	spec.Isolation = orInherited(spec.Isolation, s.Isolation, spec.Reset, ResetEngine)
	spec.Provider = orInherited(spec.Provider, s.Provider, spec.Reset, ResetEngine)
	spec.User = orInherited(spec.User, s.User, spec.Reset, ResetUser)
	spec.Dir = orInherited(spec.Dir, s.Dir, spec.Reset, ResetDir)
	spec.Lifetime = orInherited(spec.Lifetime, s.Lifetime, spec.Reset, ResetLifetime)
	spec.IdleTimeout = orInherited(spec.IdleTimeout, s.IdleTimeout, spec.Reset, ResetIdleTimeout)
	spec.AllowNewPrivileges = orInherited(spec.AllowNewPrivileges, s.AllowNewPrivileges, spec.Reset, ResetNewPrivileges)
	spec.GPUs = orInherited(spec.GPUs, s.GPUs, spec.Reset, ResetGPUs)
	spec.Labels = merged(s.Labels, spec.Labels)
	if spec.Reset&ResetEngine == 0 {
		spec.Require = slices.Compact(slices.Sorted(slices.Values(append(spec.Require, s.Require...))))
	}
	if spec.Binds == nil {
		spec.Binds = s.Binds
	}
	for _, l := range limits {
		l.set(&spec.Limits, cmp.Or(l.get(spec.Limits), l.get(s.Limits)))
	}
	if spec.Reset&ResetEnv == 0 {
		spec.Env = merged(s.env(), spec.Env)
	}
	if spec.Persistence == Directory && s.Persistence > Directory {
		return spec, fmt.Errorf("going from %s to %s persistence would lose files", s.Persistence, spec.Persistence)
	}
	// The same request again must not put a directory back as it first was.
	for _, had := range s.Mounts {
		i := slices.IndexFunc(spec.Mounts, func(m Mount) bool { return path.Clean(m.Path) == had.Path })
		if i >= 0 {
			if asked := spec.Mounts[i]; asked.Volume != had.Volume || !strings.HasPrefix(string(had.Snapshot), string(asked.Snapshot)) {
				return spec, fmt.Errorf("the sandbox has another mount at %s already", had.Path)
			}
			spec.Mounts = slices.Delete(spec.Mounts, i, i+1)
		}
		if had.Volume != "" {
			spec.Mounts = append(spec.Mounts, had)
		}
	}
	return spec, nil
}

// Resume starts a persistent sandbox from its last save, in any process that has the
// same state directory or, with [Config.ShareNames], remote store. It has the spec that it had, under the
// fields of changes that are set or that [Spec.Reset] names. Egress is never stored: it is that of changes.
// Env, Labels, Mounts and Require are added to, and Binds are replaced unless they are nil. From can only
// repeat the snapshot that the sandbox was created from.
func (m *Manager) Resume(ctx context.Context, name string, changes Spec) (_ Sandbox, err error) {
	ctx, done := m.observe(ctx, "resume")
	defer done(&err)
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	if err := catalog.CheckName(name); err != nil {
		return nil, invalid("name", err)
	}
	if changes.Name != "" && changes.Name != name {
		return nil, invalid("spec", fmt.Errorf("sandbox %q cannot resume as %.80q", name, changes.Name))
	}
	held, err := m.take(ctx, catalog.Sandbox, name, nil)
	if err != nil {
		return nil, err
	}
	defer held.release()
	head, err := held.Head()
	if err != nil {
		return nil, err
	}
	var had settings
	in := inheritance{step: resumed, name: held, fromName: true, manner: m.patience()}
	if err = json.Unmarshal(head.Settings, &had); err == nil {
		in.log, in.formerEnv = had.Log, had.env()
		in.createdFrom = had.From
		in.identity, err = had.identity()
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, fmt.Errorf("sandbox %q: %w", name, err)
	} else if err != nil {
		return nil, objects.Corrupt("the settings of sandbox %q: %w", name, err)
	}
	if changes.From != "" && !m.beganFrom(ctx, head, had, changes.From) {
		const format = "sandbox %q exists, and was not created from snapshot %.12s; " +
			"resume it without that and roll it back, or remove it first"
		return nil, invalid("spec", fmt.Errorf(format, name, changes.From))
	}
	delete(had.Labels, KeptLabel) // a kept name that is resumed is an ordinary one
	spec, err := had.with(changes)
	if err != nil {
		return nil, invalid("spec", err)
	}
	spec.Name, spec.From = name, snapshot.ID(head.Snapshot)
	sb, err := asSandbox(m.start(ctx, spec, in))
	if errors.Is(err, ErrNotFound) { // which from here would mean that there is no such sandbox
		err = objects.Corrupt("sandbox %q: %v", name, err)
	}
	return sb, err
}

// beganFrom reports whether a name's last save grew from the snapshot asked, which may be the start of an id.
func (m *Manager) beganFrom(ctx context.Context, head catalog.Head, had settings, asked snapshot.ID) bool {
	matches := func(id string) bool {
		return id != "" && (strings.HasPrefix(id, string(asked)) || strings.HasPrefix(string(asked), id))
	}
	if matches(string(had.From)) {
		return true
	}
	var last catalog.Snapshot
	err := m.space.catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		last, err = t.Load(head.Snapshot)
		return err
	})
	return had.From == "" && err == nil && matches(last.Parent) // not every head records From
}

// hasNewRights reports whether the sandbox's privileges or binds differ from those that its name has stored.
// Then a salvage must save although no file has changed, or the next resume would get back what was taken away.
func (b *box) hasNewRights() bool {
	var had settings
	head, err := b.name.Head()
	if err != nil || json.Unmarshal(head.Settings, &had) != nil {
		return true
	}
	return had.AllowNewPrivileges != b.spec.AllowNewPrivileges || !slices.Equal(had.Binds, b.spec.Binds)
}

// Remove deletes a persistent sandbox that is not running, and not its volumes or snapshots.
func (m *Manager) Remove(ctx context.Context, name string) error {
	return m.removeIfOpen(ctx, catalog.Sandbox, name)
}

// RemoveVolume deletes a volume that no running sandbox has.
func (m *Manager) RemoveVolume(ctx context.Context, name string) error {
	return m.removeIfOpen(ctx, catalog.Volume, name)
}

func (m *Manager) removeIfOpen(ctx context.Context, kind, name string) error {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	return m.remove(ctx, kind, name)
}

// remove also serves the collection that a manager does as it closes.
func (m *Manager) remove(ctx context.Context, kind, name string) error {
	if err := catalog.CheckName(name); err != nil {
		return invalid("name", err)
	}
	held, err := m.space.catalog.Take(kind, name) // what a dead owner left of it need not be saved first
	if err == nil {
		err = m.share(ctx, held, true)
	}
	if err != nil {
		return err
	}
	defer held.Release()
	return errors.Join(
		m.space.catalog.Do(ctx, func(t *catalog.Tx) error { return t.Forget(ctx, held) }),
		m.dropUnsavedOf(ctx, kind, name))
}
