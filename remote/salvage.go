package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	recordVersion = 1
	// remainsDir, in a sandbox's work directory, has a stream of changes for each layer that has been fetched, named by
	// the layer's number.
	remainsDir = "remains"
	// maxLayers bounds what the far side can claim.
	maxLayers = 1024
)

// A record is a file in a sandbox's work directory, for as long as the far side may have anything of the sandbox.
type record struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	// KeepMark is relative to the work directory, since the two may move together.
	KeepMark string `json:"keepMark"`
	// Disk is the sandbox's limit.
	Disk int64 `json:"disk,omitzero"`
}

func recordPath(dirs provider.Dirs) string  { return filepath.Join(dirs.Work, "remote.json") }
func removeRecord(dirs provider.Dirs) error { return os.Remove(recordPath(dirs)) }

func writeRecord(cfg provider.Config) (record, error) {
	mark, err := filepath.Rel(cfg.Dirs.Work, cfg.KeepMark)
	if err != nil {
		return record{}, err
	}
	r := record{Version: recordVersion, ID: cfg.ID, KeepMark: mark, Disk: cfg.Limits.Disk}
	text, err := json.Marshal(r)
	if err != nil {
		return r, err
	}
	return r, hostfs.WriteDurably(recordPath(cfg.Dirs), text)
}

// readRecord returns nil if the far side has nothing of the sandbox.
func readRecord(dirs provider.Dirs) (*record, error) {
	text, err := os.ReadFile(recordPath(dirs))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	var r record
	err = json.Unmarshal(text, &r)
	if r.Version > recordVersion { // this comes first, since a later format may not decode
		return nil, fmt.Errorf("%w: %s has format %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, recordPath(dirs), r.Version, recordVersion)
	}
	return &r, err
}

// wantsFiles reports whether the sandbox's files are still to be saved.
func (r record) wantsFiles(dirs provider.Dirs) bool {
	_, err := os.Stat(filepath.Join(dirs.Work, r.KeepMark))
	return !errors.Is(err, fs.ErrNotExist)
}

// Reclaim stops the sandbox on the far side. If its files are wanted, they stay there until they have been fetched.
func (e *engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	r, err := readRecord(dirs)
	if r == nil || err != nil {
		return err
	}
	end := via.End{Sandbox: via.Sandbox{ID: r.ID, Engine: e.name}, Keep: r.wantsFiles(dirs)}
	if err := e.ask(ctx, via.CallEnd, end, &via.None{}); err != nil {
		return err
	}
	if !end.Keep {
		return removeRecord(dirs)
	}
	// Remains that are only kept get no salvage for now, and the far side does not wait for ever.
	_ = e.fetchRemains(ctx, *r, dirs, newRemains(dirs)) // Salvage has more time, and reports a failure
	return nil
}

// Salvage fetches what the sandbox has left on the far side, unless it has done so before.
func (e *engine) Salvage(ctx context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	left := newRemains(dirs)
	r, err := readRecord(dirs)
	if err != nil {
		return nil, err
	}
	if r != nil {
		if err := e.fetchRemains(ctx, *r, dirs, left); err != nil {
			return nil, err
		}
	}
	if fetched, _ := os.ReadDir(left.dir); len(fetched) == 0 && len(left.failures) == 0 {
		return nil, errNothingLeft
	}
	return left, nil
}

var errNothingLeft = fmt.Errorf("%w: the far side did not have them", provider.ErrNothingLeft)

// fetchRemains fills left, and deletes the far side's files once all of them are here.
func (e *engine) fetchRemains(ctx context.Context, r record, dirs provider.Dirs, left *remains) error {
	id, space := via.Sandbox{ID: r.ID, Engine: e.name}, roomForFiles(r.Disk)
	s, err := e.open(ctx)
	if err != nil {
		return err
	}
	defer s.close()
	var layers int
	if err := s.Ask(ctx, via.CallSalvage, id, &layers); err != nil && !errors.Is(err, provider.ErrNothingLeft) {
		return err
	}
	if err := os.MkdirAll(left.dir, 0o700); err != nil {
		return err
	}
	for n := range min(layers, maxLayers) {
		err := left.fetch(ctx, s, n, space)
		if err != nil && (ctx.Err() != nil || s.Session.Err() != nil) {
			return err
		}
		if err != nil && !errors.Is(err, provider.ErrNothingLeft) {
			left.failures[n] = err
		}
	}
	if len(left.failures) > 0 {
		return nil
	}
	// From here on these files are the only copy.
	if err := errors.Join(hostfs.SyncDir(left.dir), hostfs.SyncDir(dirs.Work)); err != nil {
		return err
	}
	if s.do(ctx, via.CallEnd, via.End{Sandbox: id}) != nil {
		return nil // the files are here, and the far side deletes its own in time
	}
	return removeRecord(dirs)
}

// remains implements [provider.Remains].
type remains struct {
	dir string
	// failures says why the far side could not send some layers, which it still has.
	failures map[int]error
}

func newRemains(dirs provider.Dirs) *remains {
	return &remains{dir: filepath.Join(dirs.Work, remainsDir), failures: map[int]error{}}
}

func (r *remains) path(layer int) string { return filepath.Join(r.dir, strconv.Itoa(layer)) }

func (r *remains) fetch(ctx context.Context, s *session, layer int, space *room) error {
	if _, err := os.Stat(r.path(layer)); err == nil {
		return nil
	}
	draft, err := os.Create(r.dir + ".draft")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	err = s.inCall(ctx, via.CallChanges, layer, func(c wire.Call) error {
		return tree.Encode(draft, func(w provider.TreeWriter) error { return tree.Decode(space.reader(c.Reader(ctx)), w) })
	})
	if err := errors.Join(err, hostfs.SyncAndClose(draft)); err != nil {
		return err
	}
	return os.Rename(draft.Name(), r.path(layer))
}

func (r *remains) Changes(_ context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		err := tree.DecodeFile(r.path(n), w)
		if errors.Is(err, fs.ErrNotExist) {
			return cmp.Or(r.failures[n], errNothingLeft)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (*remains) Close() error { return nil }
