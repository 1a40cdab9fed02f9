package objects

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// smallPack is the size below which packs are merged.
const smallPack = packSize / 16

// Sweep deletes every object that is not live, and returns the bytes that this
// frees. The session must be alone. Whatever is copied is durable before its old
// pack goes, so a crash loses nothing.
func (s *Session) Sweep(ctx context.Context, live map[Ref]bool) (freed int64, err error) {
	return s.sweep(ctx, live, 0)
}

// SweepMost is like Sweep, but leaves a pack that is at least four fifths live. So it copies at
// most four bytes for each that it frees, beside the small packs that it merges.
func (s *Session) SweepMost(ctx context.Context, live map[Ref]bool) (freed int64, err error) {
	return s.sweep(ctx, live, 0.2)
}

// sweep leaves a pack whose share of garbage is below tolerated.
func (s *Session) sweep(ctx context.Context, live map[Ref]bool, tolerated float64) (freed int64, err error) {
	if err := errors.Join(s.refresh(), s.store.removeDrafts()); err != nil {
		return 0, err
	}
	// The index changes as packs are replaced, so which copy stays is settled now.
	kept := map[Ref]location{}
	for ref := range live {
		if copies := s.store.find(ref); len(copies) == 1 {
			kept[ref] = copies[0]
		} else if len(copies) > 1 {
			kept[ref], _, _, _ = s.firstSound(ref, copies) // or any, if all are damaged
		}
	}
	s.closePacks()
	keeps := func(p *pack, h header) bool { return kept[h.Ref].pack == p }
	var mixed, small []*pack
	for _, p := range s.store.packs {
		var garbage int64
		for _, h := range p.headers {
			if !keeps(p, h) {
				garbage += int64(h.Stored)
			}
		}
		switch {
		case !slices.ContainsFunc(p.headers, func(h header) bool { return keeps(p, h) }):
			// These go first, since they need no room on a disk that may be full.
			freed, err = freed+p.size, errors.Join(err, os.Remove(p.path))
		case garbage > 0 && float64(garbage) >= tolerated*float64(p.size):
			mixed = append(mixed, p)
		case p.size < smallPack:
			small = append(small, p)
		}
	}
	if len(mixed)+len(small) > 1 {
		mixed = append(mixed, small...)
	}
	var copied []*pack
	for i, p := range mixed {
		for _, h := range p.headers {
			if err == nil && keeps(p, h) {
				err = errors.Join(ctx.Err(), s.copy(h.Ref, kept[h.Ref]))
			} else {
				freed += int64(h.Stored)
			}
		}
		if copied = append(copied, p); err == nil && (len(s.drafts) > 1 || i == len(mixed)-1) {
			err, copied = s.replace(copied), nil
		}
		if err != nil {
			return 0, err
		}
	}
	return freed, err
}

// copy does not verify, or one damaged object would stop every collection.
func (s *Session) copy(ref Ref, from location) error {
	blob, err := s.read(ref, from)
	if err != nil {
		return err
	}
	return s.write(blob)
}

func (s *Session) replace(old []*pack) error {
	err := s.Commit()
	for _, p := range old {
		if err == nil {
			err = os.Remove(p.path)
		}
	}
	return err
}

func (s *Store) removeDrafts() error {
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), draftSuffix) {
			err = errors.Join(err, os.Remove(filepath.Join(s.dir, entry.Name())))
		}
	}
	return err
}
