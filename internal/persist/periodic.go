package persist

import (
	"context"

	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

// startPeriodicSaves has the volumes, and a volatile root, saved at each [Options.SaveInterval] from now on.
func (s *Sandbox) startPeriodicSaves() {
	if s.savesPeriodically {
		return
	}
	s.savesPeriodically = true
	interval := s.options().SaveInterval
	go func() {
		for wake.Sleep(s.life.Context(), interval) {
			if s.life.State() != lifecycle.Running {
				continue
			}
			err := s.life.Exclusive(context.Background(), lifecycle.Save, s.savePeriodically)
			if !s.life.HasEnded() {
				s.onPeriodicSave(err)
			}
		}
	}()
}

// hasVolatileRoot reports whether a name has files that its engine may not leave behind.
func (s *Sandbox) hasVolatileRoot() bool {
	d := s.description.Get()
	return s.name != nil && d.Settings.Persistence >= provider.Filesystem && d.Actual.Guest.VolatileRoot
}

func (s *Sandbox) savePeriodically(ctx context.Context) error {
	err := s.WhileFrozen(ctx, func() error {
		saver := s.newSaver()
		if !s.hasVolatileRoot() {
			return saver.saveVolumes(ctx, nil)
		}
		err := saver.save(ctx, provider.Filesystem, nil)
		if err != nil {
			_ = saver.saveVolumes(ctx, nil) // they may not be at fault; err already says that all is not well
		}
		return err
	})
	if err != nil {
		return err
	}
	s.Publish() // for its losses
	return s.omittedBy(s.names())
}
