package persist

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/snapshot"
)

// A Paused is a sandbox's name, locked, with its last save. It must be closed.
type Paused struct {
	Settings description.Settings
	Snapshot snapshot.ID

	space *Namespace
	lock  *heldName
}

// OpenPaused locks a name that has been saved.
func (n *Namespace) OpenPaused(ctx context.Context, name string) (*Paused, error) {
	if err := catalog.CheckName(name); err != nil {
		return nil, errs.Invalid("name", err)
	}
	lock, err := n.lock(ctx, catalog.Sandbox, name)
	if err != nil {
		return nil, err
	}
	p := &Paused{space: n, lock: lock}
	if err := p.readHead(); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Paused) readHead() error {
	head, err := p.lock.Head()
	if err != nil {
		return err
	}
	p.Snapshot = snapshot.ID(head.Snapshot)
	if err := json.Unmarshal(head.Settings, &p.Settings); err != nil {
		return objects.Corrupt("the settings of sandbox %q: %w", p.lock.Name, err)
	}
	return nil
}

// CheckResumable fails if this release cannot go on with the settings.
func (p *Paused) CheckResumable() error {
	_, err := p.Settings.Identity()
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		return fmt.Errorf("sandbox %q: %w", p.lock.Name, err)
	case err != nil:
		return objects.Corrupt("the settings of sandbox %q: %w", p.lock.Name, err)
	}
	return nil
}

// Names lets a new sandbox share the lock.
func (p *Paused) Names() HeldNames { return HeldNames{name: p.lock} }

// Close releases the name, unless a sandbox has come to share it.
func (p *Paused) Close() { p.lock.release() }

// WasCreatedFrom reports whether the sandbox grew from a snapshot, whose id may be shortened.
func (p *Paused) WasCreatedFrom(ctx context.Context, asked snapshot.ID) bool {
	if p.Settings.From != "" {
		return description.IsSameSnapshot(p.Settings.From, asked)
	}
	// A head of version 1 does not record From, but its save may have that snapshot as its parent.
	var last catalog.Snapshot
	err := p.space.Catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		last, err = t.Load(string(p.Snapshot))
		return err
	})
	return err == nil && description.IsSameSnapshot(snapshot.ID(last.Parent), asked)
}
