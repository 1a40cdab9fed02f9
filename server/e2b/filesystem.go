package e2b

import (
	"cmp"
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
	maxListed      = 100_000
	maxListedBytes = 32 << 20
)

func filesystemService() service {
	return service{
		"Stat": unary(call.stat), "MakeDir": unary(call.makeDir), "Move": unary(call.move), "ListDir": unary(call.listDir), "Remove": unary(call.remove),
		"WatchDir":      streaming(watchEvent{Keepalive: &empty{}}, call.watchDir),
		"CreateWatcher": unary(call.createWatcher), "GetWatcherEvents": unary(call.watcherEvents), "RemoveWatcher": unary(call.removeWatcher),
	}
}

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

// textBytes counts all that the guest chooses.
func (e *fileEntry) textBytes() int {
	return len(e.Name) + len(e.Path) + len(e.Owner) + len(e.Group) + len(e.SymlinkTarget) + sizeOf(e.Metadata)
}

// entryOf gives a link the type and the mode of what it leads to, if that is there.
func (c call) entryOf(ctx context.Context, name string, info sandbox.FileInfo) *fileEntry {
	entry := &fileEntry{Name: path.Base(name), Path: name, Size: info.Size, Permissions: info.Mode.String(), Metadata: map[string]string{}}
	entry.Owner, entry.Group = c.ownersOf(ctx, info)
	if at := info.ModTime.UTC(); at.Year() >= 1 && at.Year() <= 9999 {
		entry.ModifiedTime = at
	}
	if entry.IsSymlink = info.Mode&fs.ModeSymlink != 0; entry.IsSymlink {
		if entry.SymlinkTarget = info.LinkTarget; !path.IsAbs(info.LinkTarget) {
			entry.SymlinkTarget = path.Join(path.Dir(name), info.LinkTarget)
		}
		if target, err := c.files().Stat(ctx, name); err == nil {
			info = target
		}
	}
	entry.Mode = info.Mode.Perm()
	entry.Type = map[fs.FileMode]string{0: "FILE_TYPE_FILE", fs.ModeDir: "FILE_TYPE_DIRECTORY", fs.ModeSymlink: "FILE_TYPE_SYMLINK"}[info.Mode.Type()]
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

func (c call) stat(ctx context.Context, asked *pathRequest) (entryResponse, error) {
	name, err := c.resolve(ctx, asked.Path)
	if err != nil {
		return entryResponse{}, err
	}
	info, err := c.files().Lstat(ctx, name)
	if err != nil {
		return entryResponse{}, err
	}
	return entryResponse{c.entryOf(ctx, name, info)}, nil
}

func (c call) makeDir(ctx context.Context, asked *pathRequest) (entryResponse, error) {
	name, err := c.resolve(ctx, asked.Path)
	if err != nil {
		return entryResponse{}, err
	}
	if info, err := c.files().Stat(ctx, name); err == nil && info.Mode.IsDir() {
		return entryResponse{}, fmt.Errorf("%s: %w", name, fs.ErrExist)
	}
	if err := c.makeDirs(ctx, name); err != nil {
		return entryResponse{}, err
	}
	return c.stat(ctx, asked)
}

type moveRequest struct{ Source, Destination string }

func (c call) move(ctx context.Context, asked *moveRequest) (entryResponse, error) {
	from, err := c.resolve(ctx, asked.Source)
	to, toErr := c.resolve(ctx, asked.Destination)
	if err = cmp.Or(err, toErr); err == nil {
		_, err = c.files().Lstat(ctx, from)
	}
	if err == nil {
		err = c.makeDirs(ctx, path.Dir(to))
	}
	if err == nil {
		err = c.files().Rename(ctx, from, to)
	}
	if err != nil {
		return entryResponse{}, err
	}
	return c.stat(ctx, &pathRequest{to})
}

func (c call) remove(ctx context.Context, asked *pathRequest) (empty, error) {
	if asked.Path == "" { // which elsewhere means the home directory
		return empty{}, badRequest("no path")
	}
	name, err := c.resolve(ctx, asked.Path)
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
	bytes   int
}

func (c call) listDir(ctx context.Context, asked *listRequest) (found listing, _ error) {
	dir, err := c.resolve(ctx, asked.Path)
	if err == nil {
		err = c.list(ctx, dir, max(asked.Depth, 1), &found)
	}
	return found, err
}

func (c call) list(ctx context.Context, dir string, depth uint32, found *listing) error {
	infos, err := c.files().List(ctx, dir)
	if err != nil {
		return err
	}
	for _, info := range infos {
		entry := c.entryOf(ctx, path.Join(dir, info.Name), info)
		found.Entries, found.bytes = append(found.Entries, entry), found.bytes+entry.textBytes()
		if len(found.Entries) > maxListed || found.bytes > maxListedBytes {
			return fmt.Errorf("%w: a listing may have %d entries, and %d MiB", sandbox.ErrLimit, maxListed, maxListedBytes>>20)
		}
		if depth > 1 && info.Mode.IsDir() {
			if err := c.list(ctx, entry.Path, depth-1, found); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
