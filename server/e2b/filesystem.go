package e2b

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
)

const (
	// metadataPrefix starts the extended attributes that are a file's metadata.
	metadataPrefix = "user.e2b."
	// maxListed and maxListedBytes bound the entries of one listing, and their text.
	maxListed      = 100_000
	maxListedBytes = 32 << 20
)

// filesystemService returns the procedures of E2B's service filesystem.Filesystem.
func filesystemService() service {
	return service{
		"Stat":             unary(call.stat),
		"MakeDir":          unary(call.makeDir),
		"Move":             unary(call.move),
		"ListDir":          unary(call.listDir),
		"Remove":           unary(call.remove),
		"WatchDir":         streaming(watchEvent{Keepalive: &empty{}}, call.watchDir),
		"CreateWatcher":    unary(call.createWatcher),
		"GetWatcherEvents": unary(call.watcherEvents),
		"RemoveWatcher":    unary(call.removeWatcher),
	}
}

// fileTypes has E2B's name for each type of file that it knows.
var fileTypes = map[fs.FileMode]string{
	0:              "FILE_TYPE_FILE",
	fs.ModeDir:     "FILE_TYPE_DIRECTORY",
	fs.ModeSymlink: "FILE_TYPE_SYMLINK",
}

// A fileEntry describes a file to a client.
type fileEntry struct {
	Name          string            `json:"name"`
	Type          string            `json:"type,omitzero"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          fs.FileMode       `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime,omitzero"`
	SymlinkTarget string            `json:"symlinkTarget,omitzero"`
	IsSymlink     bool              `json:"isSymlink,omitzero"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

// textBytes counts the bytes of the fields whose length the guest chooses.
func (e *fileEntry) textBytes() int {
	return len(e.Name) + len(e.Path) + len(e.Owner) + len(e.Group) + len(e.SymlinkTarget) + sizeOf(e.Metadata)
}

// entryOf describes the file at name. A symbolic link gets the type and the mode of its target, if that exists.
func (c call) entryOf(ctx context.Context, name string, info sandbox.FileInfo) *fileEntry {
	entry := &fileEntry{
		Name: path.Base(name), Path: name, Size: info.Size, Permissions: info.Mode.String(),
		IsSymlink: info.Mode&fs.ModeSymlink != 0, Metadata: map[string]string{},
	}
	entry.Owner, entry.Group = c.ownersOf(ctx, info)
	if at := info.ModTime.UTC(); at.Year() >= 1 && at.Year() <= 9999 { // JSON has no other years
		entry.ModifiedTime = at
	}
	if entry.IsSymlink {
		entry.SymlinkTarget = info.LinkTarget
		if !path.IsAbs(info.LinkTarget) {
			entry.SymlinkTarget = path.Join(path.Dir(name), info.LinkTarget)
		}
		if target, err := c.files().Stat(ctx, name); err == nil {
			info = target
		}
	}
	entry.Mode = info.Mode.Perm()
	entry.Type = fileTypes[info.Mode.Type()]
	for attribute, value := range info.Attributes {
		if key, isMetadata := strings.CutPrefix(attribute, metadataPrefix); isMetadata {
			entry.Metadata[key] = value
		}
	}
	return entry
}

type pathRequest struct{ Path string }

type entryResponse struct {
	Entry *fileEntry `json:"entry"`
}

// stat is the procedure Stat.
func (c call) stat(ctx context.Context, req *pathRequest) (entryResponse, error) {
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return entryResponse{}, err
	}
	info, err := c.files().Lstat(ctx, name)
	if err != nil {
		return entryResponse{}, err
	}
	return entryResponse{c.entryOf(ctx, name, info)}, nil
}

// makeDir is the procedure MakeDir. It makes the parents too, and fails if the directory exists.
func (c call) makeDir(ctx context.Context, req *pathRequest) (entryResponse, error) {
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return entryResponse{}, err
	}
	if info, err := c.files().Stat(ctx, name); err == nil && info.Mode.IsDir() {
		return entryResponse{}, fmt.Errorf("%s: %w", name, fs.ErrExist)
	}
	if err := c.makeDirs(ctx, name); err != nil {
		return entryResponse{}, err
	}
	return c.stat(ctx, req)
}

type moveRequest struct{ Source, Destination string }

// move is the procedure Move. It makes the destination's parents, but only if the source exists.
func (c call) move(ctx context.Context, req *moveRequest) (entryResponse, error) {
	from, err := c.resolve(ctx, req.Source)
	if err != nil {
		return entryResponse{}, err
	}
	to, err := c.resolve(ctx, req.Destination)
	if err != nil {
		return entryResponse{}, err
	}
	if _, err := c.files().Lstat(ctx, from); err != nil {
		return entryResponse{}, err
	}
	if err := c.makeDirs(ctx, path.Dir(to)); err != nil {
		return entryResponse{}, err
	}
	if err := c.files().Rename(ctx, from, to); err != nil {
		return entryResponse{}, err
	}
	return c.stat(ctx, &pathRequest{to})
}

// remove is the procedure Remove. It removes a directory with all that is in it.
func (c call) remove(ctx context.Context, req *pathRequest) (empty, error) {
	if req.Path == "" { // in other procedures an empty path means the home directory
		return empty{}, badRequest("no path")
	}
	name, err := c.resolve(ctx, req.Path)
	if err != nil {
		return empty{}, err
	}
	return empty{}, c.files().RemoveAll(ctx, name)
}

type listRequest struct {
	Path  string
	Depth uint32
}

type listing struct {
	Entries []*fileEntry `json:"entries"`
	// bytes is the sum of the entries' textBytes.
	bytes int
}

// listDir is the procedure ListDir.
func (c call) listDir(ctx context.Context, req *listRequest) (listing, error) {
	dir, err := c.resolve(ctx, req.Path)
	if err != nil {
		return listing{}, err
	}
	var found listing
	err = c.list(ctx, dir, max(req.Depth, 1), &found)
	return found, err
}

// list adds the entries of dir to found, down to depth levels. It skips a subdirectory that has just been removed.
func (c call) list(ctx context.Context, dir string, depth uint32, found *listing) error {
	infos, err := c.files().List(ctx, dir)
	if err != nil {
		return err
	}
	for _, info := range infos {
		entry := c.entryOf(ctx, path.Join(dir, info.Name), info)
		found.Entries = append(found.Entries, entry)
		found.bytes += entry.textBytes()
		if len(found.Entries) > maxListed || found.bytes > maxListedBytes {
			return fmt.Errorf("%w: a listing may have %d entries, and %d MiB",
				sandbox.ErrLimit, maxListed, maxListedBytes>>20)
		}
		if depth > 1 && info.Mode.IsDir() {
			if err := c.list(ctx, entry.Path, depth-1, found); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
