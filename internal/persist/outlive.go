package persist

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

// This file is the owner's part in letting a sandbox outlive it. adopt.go is the next owner's.

// A running note is what an adopter needs beside the journal. A later release reads it, so no field changes its
// meaning. It need not survive a power cut, since the guest does not.
type running struct {
	Settings   description.Settings `json:"settings"`
	Actual     description.Actual   `json:"actual"`
	ClaimEnv   description.Env      `json:"claimEnv,omitempty"`
	HasGateway bool                 `json:"hasGateway,omitzero"`
	Losses     []string             `json:"losses,omitempty"`
	Spent      egress.Spent         `json:"spent,omitzero"`
	Marked     bool                 `json:"marked,omitzero"`
	// Masked, sealed, has the values that the log masks because of a name or a shape.
	Masked []byte `json:"masked,omitempty"`

	// Deadline ends the lifetime, and Commands has the time at which each command with a timeout is killed.
	Created  time.Time                        `json:"created"`
	Deadline time.Time                        `json:"deadline,omitzero"`
	Commands map[provider.ProcessID]time.Time `json:"commands,omitempty"`

	// IsPrivate says, for each layer, whether its lower tree is a name's save.
	IsPrivate []bool `json:"private"`
}

const runningNote = state.Note[running]("running.json")

// termsTimeout bounds a change of terms, which the guest can stall.
const termsTimeout = time.Minute

// outliving is what the engine and the lease have been told, so that nothing is written twice.
type outliving struct {
	// mu is held for each update, and guards the rest.
	mu sync.Mutex
	// isSuspended is set while no other process could take over, and isUnsupported if none ever can.
	isSuspended, isUnsupported bool
	terms                      provider.Terms
	// isInherited says that the engine has the last owner's terms, and this instance has yet to be told any.
	isInherited bool
	note        []byte
	// sealedMasks are those of masks.
	masks       [][]byte
	sealedMasks []byte
}

// UpdateTerms brings up to date what an adopter needs, and how long the sandbox would wait for one. A sandbox waits for
// none unless it has a name, an Outlive and a caller, and takes work. Any goroutine may call it.
func (s *Sandbox) UpdateTerms() error {
	o := &s.outliving
	o.mu.Lock()
	defer o.mu.Unlock()
	d, now := s.description.Get(), s.life.State()
	var terms provider.Terms
	isWanted := d.Name != "" && d.Settings.Outlive > 0 && now.HasCaller() && now.Allows(lifecycle.Work)
	if isWanted && !o.isSuspended && !o.isUnsupported {
		terms = provider.Terms{For: d.Settings.Outlive, Deadline: s.life.Deadline()}
	}
	if o.isInherited { // this comes before the note, which must not keep a setting that the engine refuses
		if err := s.setTermsLocked(terms); err != nil {
			return err
		}
		o.isInherited = false
	}
	if terms.For > 0 {
		if err := s.writeRunningNoteLocked(d); err != nil {
			return fmt.Errorf("prepare for the sandbox to outlive its owner: %w", err)
		}
	}
	if terms == o.terms || s.life.HasEnded() {
		return nil
	}
	return s.setTermsLocked(terms)
}

// RefreshTerms is UpdateTerms after a change that an adopter can do without. It only logs a failure.
func (s *Sandbox) RefreshTerms() {
	if err := s.UpdateTerms(); err != nil && !s.life.HasEnded() {
		s.options().Logger.Warn("cannot update how a sandbox outlives its owner", "id", s.lease.ID, "error", err)
	}
}

func (s *Sandbox) setTermsLocked(terms provider.Terms) error {
	outliver, ok := s.instance.(provider.Outliver)
	if !ok {
		return fmt.Errorf("%s declares outliving but cannot do it: %w", s.engine.Name(), errors.ErrUnsupported)
	}
	ctx, cancel := context.WithTimeout(s.life.Context(), termsTimeout)
	defer cancel()
	err := outliver.SetTerms(ctx, terms)
	if errors.Is(err, errors.ErrUnsupported) && s.origin.WithMemory { // to refuse would lose the processes now
		s.outliving.isUnsupported = true
		s.description.Update(func(d *description.Sandbox) {
			caveat := "The sandbox ends with its owner: " + errs.Text(err) + "."
			d.Actual.Guest.Caveats = append(slices.Clip(d.Actual.Guest.Caveats), caveat)
		})
		return nil
	}
	if err != nil {
		return fmt.Errorf("have the sandbox outlive its owner: %w", err)
	}
	s.outliving.terms = terms
	return nil
}

func (s *Sandbox) writeRunningNoteLocked(d description.Sandbox) error {
	o := &s.outliving
	if masks := s.secrets.SuspectedSecrets(); !slices.EqualFunc(masks, o.masks, bytes.Equal) {
		sealed, err := s.space.Catalog.SealMasks(masks)
		if err != nil {
			return err
		}
		o.masks, o.sealedMasks = masks, sealed
	}
	note := running{
		Settings: d.Settings, Actual: d.Actual, ClaimEnv: d.ClaimEnv, HasGateway: d.HasGateway, Losses: d.Losses,
		Spent: s.secrets.Spent(), Marked: d.Marked, Masked: o.sealedMasks,
		Created: d.Created, Deadline: s.life.Deadline(), Commands: s.life.CommandDeadlines(),
		IsPrivate: s.privateLayers(),
	}
	text, err := json.Marshal(note)
	if err != nil || bytes.Equal(text, o.note) {
		return err
	}
	if err := runningNote.Write(s.lease, note); err != nil {
		return err
	}
	o.note = text
	return nil
}

// privateLayers returns [running.IsPrivate].
func (s *Sandbox) privateLayers() []bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	isPrivate := []bool{s.origin.Source == OwnSave}
	for _, m := range s.mounts {
		isPrivate = append(isPrivate, m.isPrivate)
	}
	return isPrivate
}

// WithoutTerms runs work that another process could not take over half way, such as a mount. If the owner dies
// meanwhile, the sandbox ends with it.
func (s *Sandbox) WithoutTerms(work func() error) error {
	s.suspendTerms(true)
	defer s.RefreshTerms()
	defer s.suspendTerms(false)
	if err := s.UpdateTerms(); err != nil {
		return err
	}
	return work()
}

func (s *Sandbox) suspendTerms(isSuspended bool) {
	s.outliving.mu.Lock()
	defer s.outliving.mu.Unlock()
	s.outliving.isSuspended = isSuspended
}

// CanOutlive reports whether the sandbox is one that waits for an adopter. Any goroutine may call it.
func (s *Sandbox) CanOutlive() bool {
	s.outliving.mu.Lock()
	defer s.outliving.mu.Unlock()
	d := s.description.Get()
	return d.Name != "" && d.Settings.Outlive > 0 && !s.outliving.isUnsupported
}

// Leave takes the place of Salvage and Close for a sandbox that runs on. The names go last, so that whoever gets one
// finds the lease free.
func (s *Sandbox) Leave() {
	s.lease.Abandon()
	s.releaseAll()
}

// InheritedSecrets stands for the secrets that commands were given under an earlier owner, for a fork or a successor to
// look for too. Any goroutine may call it.
func (s *Sandbox) InheritedSecrets() catalog.Fingerprints { return s.origin.Inherited }
