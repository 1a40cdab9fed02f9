package objects

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// smallPack is the size below which packs are merged.
const smallPack = packSize / 16

// Sweep deletes every object that is not in live, and returns the bytes that this frees. The session must come from
// [Store.BeginAlone]. A live object's new copy is durable before its old pack is deleted, so a crash loses nothing.
func (s *Session) Sweep(ctx context.Context, live map[Ref]bool) (freed int64, err error) {
	return s.sweep(ctx, live, 0)
}

// SweepMost is like Sweep, but leaves a pack that is at least four fifths live. So it copies at
// most four bytes for each byte that it frees, apart from the small packs that it merges.
func (s *Session) SweepMost(ctx context.Context, live map[Ref]bool) (freed int64, err error) {
	return s.sweep(ctx, live, 0.2)
}

// sweep is like Sweep, but leaves a pack whose share of garbage is below tolerated.
func (s *Session) sweep(ctx context.Context, live map[Ref]bool, tolerated float64) (freed int64, err error) {
	refreshErr := s.refresh()
	draftsErr := s.store.removeDrafts()
	if err := errors.Join(refreshErr, draftsErr); err != nil {
		return 0, err
	}
	kept := s.chooseCopies(live)
	s.closePacks()

	var toRewrite, small []*pack
	for _, p := range s.store.allPacks() {
		garbage, keepsAny := kept.garbageIn(p)
		switch {
		case !keepsAny:
			// Such packs go first, since deleting them needs no room on a disk that may be full.
			freed += p.size
			removeErr := os.Remove(p.path)
			err = errors.Join(err, removeErr)
		case garbage > 0 && float64(garbage) >= tolerated*float64(p.size):
			toRewrite = append(toRewrite, p)
		case p.size < smallPack:
			small = append(small, p)
		}
	}
	if err != nil {
		return freed, err
	}
	if len(toRewrite)+len(small) > 1 {
		toRewrite = append(toRewrite, small...)
	}
	dropped, err := s.rewrite(ctx, toRewrite, kept)
	if err != nil {
		return 0, err
	}
	return freed + dropped, nil
}

// keptCopies has the one copy of each live object that a sweep keeps.
type keptCopies map[Ref]location

// chooseCopies picks a copy of each live object. The choice comes first, since the index changes as packs are replaced.
func (s *Session) chooseCopies(live map[Ref]bool) keptCopies {
	kept := keptCopies{}
	for ref := range live {
		if copies := s.store.find(ref); len(copies) == 1 {
			kept[ref] = copies[0]
		} else if len(copies) > 1 {
			kept[ref], _, _, _ = s.firstIntact(ref, copies) // or the last, if all are damaged
		}
	}
	return kept
}

// garbageIn returns the bytes of p that are not kept, and whether any blob of p is kept.
func (k keptCopies) garbageIn(p *pack) (garbage int64, keepsAny bool) {
	for _, h := range p.headers {
		if k[h.Ref].pack == p {
			keepsAny = true
		} else {
			garbage += int64(h.Stored)
		}
	}
	return garbage, keepsAny
}

// rewrite copies the kept blobs of packs to new packs, deletes the old packs, and returns the bytes that it left out.
// It commits whenever a new pack has filled, so that it needs little spare room on the disk.
func (s *Session) rewrite(ctx context.Context, packs []*pack, kept keptCopies) (freed int64, _ error) {
	var copied []*pack
	for i, p := range packs {
		for _, h := range p.headers {
			if kept[h.Ref].pack != p {
				freed += int64(h.Stored)
				continue
			}
			if err := ctx.Err(); err != nil {
				return 0, err
			}
			if err := s.copy(h.Ref, kept[h.Ref]); err != nil {
				return 0, err
			}
		}
		copied = append(copied, p)
		if len(s.drafts) > 1 || i == len(packs)-1 {
			if err := s.replace(copied); err != nil {
				return 0, err
			}
			copied = nil
		}
	}
	return freed, nil
}

// copy writes the blob at from to the session's draft. It does not verify the blob, or one damaged object would stop
// every collection.
func (s *Session) copy(ref Ref, from location) error {
	blob, err := s.read(ref, from)
	if err != nil {
		return err
	}
	return s.write(blob)
}

// replace commits the drafts, and then deletes the old packs that were copied to them.
func (s *Session) replace(old []*pack) error {
	if err := s.Commit(); err != nil {
		return err
	}
	for _, p := range old {
		if err := os.Remove(p.path); err != nil {
			return err
		}
	}
	return nil
}

// removeDrafts deletes the drafts that dead sessions have left. The caller's session must be the only one.
func (s *Store) removeDrafts() error {
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), draftSuffix) {
			err = errors.Join(err, os.Remove(filepath.Join(s.dir, entry.Name())))
		}
	}
	return err
}
