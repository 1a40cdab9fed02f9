package remote

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// archiveName is the name of the one file in the tree that carries a Docker archive.
const archiveName = "archive"

// sendLayer returns the far side's path of a tree of the snapshot store, whose contents id names.
func (s *session) sendLayer(ctx context.Context, id string, source provider.TreeSource) (string, error) {
	return s.sendTree(ctx, via.Tree{Key: id, IsLayer: true}, source)
}

// sendTree returns the far side's path of a tree. It reads source only if the far side does not know t, and even then
// sends only the chunks that are new there.
func (s *session) sendTree(ctx context.Context, t via.Tree, source provider.TreeSource) (path string, _ error) {
	if t.Key != "" {
		if err := s.Ask(ctx, via.CallFindTree, t, &path); err != nil || path != "" {
			return path, err
		}
	}
	encode := func(w io.Writer) error {
		return tree.Encode(w, func(entries provider.TreeWriter) error { return source(ctx, entries) })
	}
	err := s.inCall(ctx, via.CallPutTree, t, func(c wire.Call) error { return via.SendChunks(ctx, c, &path, encode) })
	return path, err
}

// sendImage returns the far side's reference to an image. An image on this machine's disk is sent there. The far side
// pulls from a registry by itself, and "host" means its own programs.
func (s *session) sendImage(ctx context.Context, cfg provider.Config) (string, error) {
	ref, err := imageref.Parse(cfg.Image)
	if err != nil || ref.Path == "" {
		return cfg.Image, err
	}
	var source provider.TreeSource
	switch ref.Kind {
	case imageref.Dir:
		source = dirSource(ref.Path)
	case imageref.Archive:
		source = archiveSource(ref.Path)
	default:
		source = layoutSource(ref)
	}
	farPath, err := s.sendTree(ctx, via.Tree{Key: keyOf(ctx, ref)}, source)
	if err != nil {
		return "", fmt.Errorf("image %s: %w", ref, err)
	}
	ref.Path = farPath
	if ref.Kind == imageref.Archive {
		ref.Path = path.Join(farPath, archiveName)
	}
	return ref.String(), nil
}

// keyOf returns a key that changes with any of an image's files. It is empty if the files' metadata cannot vouch for
// that.
func keyOf(ctx context.Context, ref imageref.Ref) string {
	began := time.Now()
	hash := sha256.New()
	fmt.Fprintln(hash, ref, os.Geteuid())
	err := filepath.Walk(ref.Path, func(name string, info fs.FileInfo, err error) error {
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		stamp := hostfs.StampOf(info)
		if !stamp.SettledBy(began) {
			return errors.New("a file may yet change and keep its stamp")
		}
		fmt.Fprintf(hash, "%q %v\n", name, stamp)
		return nil
	})
	if err != nil {
		return ""
	}
	return hex.EncodeToString(hash.Sum(nil))
}

// dirSource reads a root filesystem. This user's own files become root's, as they do for a guest on this machine.
func dirSource(dir string) provider.TreeSource {
	asGuestSees := func(e *provider.Entry) bool {
		if int(e.UID) == os.Geteuid() && os.Geteuid() != 0 {
			e.UID, e.GID = 0, 0
		}
		if runtime.GOOS == "windows" { // which has no bit for a program
			e.Mode = e.Mode.Type() | 0o755
		}
		return true
	}
	return func(ctx context.Context, w provider.TreeWriter) error {
		if info, err := os.Stat(dir); err != nil || !info.IsDir() {
			return fmt.Errorf("%w: %s is not a directory", provider.ErrBadImage, dir)
		}
		return new(tree.Walker).WalkDir(ctx, dir, tree.Rewrite(w, asGuestSees))
	}
}

func archiveSource(file string) provider.TreeSource {
	return func(ctx context.Context, w provider.TreeWriter) error {
		return tree.WalkFile(ctx, file, archiveName, tree.Rewrite(w, asData))
	}
}

// asData is an edit for [tree.Rewrite] that drops all metadata, so that the same contents make the same tree.
func asData(e *provider.Entry) (keep bool) {
	e.UID, e.GID, e.ModTime = 0, 0, time.Unix(0, 0)
	return tree.MakePlain(e)
}

// withNearPath has err, from the far side, speak of an image by the path that the user gave.
func withNearPath(err error, farImage, nearImage string) error {
	far, _ := imageref.Parse(farImage) // both have been parsed before
	near, _ := imageref.Parse(nearImage)
	if near.Path == "" || far.Path == "" {
		return err
	}
	return reworded{err, strings.ReplaceAll(err.Error(), far.Path, near.Path)}
}

type reworded struct {
	cause   error
	message string
}

func (r reworded) Error() string { return r.message }
func (r reworded) Unwrap() error { return r.cause }
