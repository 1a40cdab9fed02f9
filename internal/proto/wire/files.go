package wire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// Files returns the guest's files, as user sees them.
func (c *Client) Files(user string) provider.Files { return files{c, user} }

// files implements [provider.Files] with calls to the agent.
type files struct {
	*Client
	user string
}

// fileInfo carries the time as numbers, since a file's year may have any size.
type fileInfo struct {
	provider.FileInfo
	Seconds, Nanoseconds int64
}

// packInfo turns info into its form on the wire.
func packInfo(info provider.FileInfo) fileInfo {
	packed := fileInfo{info, info.ModTime.Unix(), int64(info.ModTime.Nanosecond())}
	packed.ModTime = time.Time{}
	return packed
}

// unpack undoes packInfo. The caller supplies the name, since the guest's own may be hostile.
func (i fileInfo) unpack(name string) provider.FileInfo {
	info := i.FileInfo
	info.Name = name
	info.Size = max(info.Size, 0)
	info.ModTime = time.Unix(i.Seconds, i.Nanoseconds)
	return info
}

// isLocal reports whether a name from the guest stays beneath its directory.
func isLocal(name string) bool {
	for element := range strings.SplitSeq(name, "/") {
		if element == "" || element == "." || element == ".." || strings.ContainsRune(element, 0) {
			return false
		}
	}
	return true
}

func (f files) Open(ctx context.Context, name string, offset int64) (io.ReadCloser, provider.FileInfo, error) {
	var info fileInfo
	call, err := f.ask(ctx, request{Op: opOpen, User: f.user, Path: name, Offset: offset}, &info)
	if err != nil {
		return nil, provider.FileInfo{}, err
	}
	return &dataReader{ctx: ctx, call: call}, info.unpack(path.Base(name)), nil
}

func (f files) Write(ctx context.Context, name string, r io.Reader, mode fs.FileMode) error {
	return f.upload(ctx, request{Op: opWrite, User: f.user, Path: name, Mode: mode}, r)
}

func (f files) Unpack(ctx context.Context, dir string, r io.Reader) error {
	return f.upload(ctx, request{Op: opUnpack, User: f.user, Path: dir}, r)
}

// upload makes a call whose body is the contents of r.
func (f files) upload(ctx context.Context, req request, r io.Reader) error {
	return f.send(ctx, req, func(c *call) error { return c.sendAll(ctx, r) })
}

func (f files) Pack(ctx context.Context, dir string, w io.Writer) error {
	call, err := f.begin(ctx, request{Op: opPack, User: f.user, Path: dir})
	if err != nil {
		return err
	}
	defer call.Close()
	_, err = io.Copy(w, &dataReader{ctx: ctx, call: call})
	return err
}

func (f files) Stat(ctx context.Context, name string, followLink bool) (provider.FileInfo, error) {
	var info fileInfo
	if err := f.fetch(ctx, request{Op: opStat, User: f.user, Path: name, FollowLink: followLink}, &info); err != nil {
		return provider.FileInfo{}, err
	}
	return info.unpack(path.Base(name)), nil
}

func (f files) List(ctx context.Context, dir string) ([]provider.FileInfo, error) {
	packed, err := fetchList[fileInfo](ctx, f.Client, request{Op: opList, User: f.user, Path: dir}, maxListBytes)
	if err != nil {
		return nil, err
	}
	list := make([]provider.FileInfo, len(packed))
	for i, info := range packed {
		if !isLocal(info.Name) || strings.Contains(info.Name, "/") {
			return nil, f.translate(violation("a directory entry named %.200q", info.Name))
		}
		list[i] = info.unpack(info.Name)
	}
	return list, nil
}

func (f files) Mkdir(ctx context.Context, dir string, mode fs.FileMode) error {
	return f.do(ctx, request{Op: opMkdir, User: f.user, Path: dir, Mode: mode})
}

func (f files) Rename(ctx context.Context, from, to string) error {
	return f.do(ctx, request{Op: opRename, User: f.user, Path: from, Target: to})
}

func (f files) Remove(ctx context.Context, name string, recursive bool) error {
	return f.do(ctx, request{Op: opRemove, User: f.user, Path: name, Recursive: recursive})
}

func (f files) Chmod(ctx context.Context, name string, mode fs.FileMode) error {
	return f.do(ctx, request{Op: opChmod, User: f.user, Path: name, Mode: mode})
}

func (f files) Chown(ctx context.Context, name string, uid, gid int) error {
	return f.do(ctx, request{Op: opSetOwner, User: f.user, Path: name, UID: uid, GID: gid})
}

func (f files) SetAttribute(ctx context.Context, name, attribute, value string) error {
	return f.do(ctx, request{Op: opSetAttribute, User: f.user, Path: name, Target: attribute, Data: []byte(value)})
}

func (f files) SetModTime(ctx context.Context, name string, modified time.Time) error {
	req := request{Op: opSetModTime, User: f.user, Path: name}
	req.Seconds, req.Nanoseconds = modified.Unix(), int64(modified.Nanosecond())
	return f.do(ctx, req)
}

func (f files) Symlink(ctx context.Context, target, name string) error {
	return f.do(ctx, request{Op: opSymlink, User: f.user, Path: name, Target: target})
}

func (f files) Link(ctx context.Context, target, name string) error {
	return f.do(ctx, request{Op: opLink, User: f.user, Path: name, Target: target})
}

func (f files) Sync(ctx context.Context, name string) error {
	return f.do(ctx, request{Op: opSync, User: f.user, Path: name})
}

func (f files) Search(ctx context.Context, top string, s provider.Search, found func(provider.Match) error) error {
	call, err := f.begin(ctx, request{Op: opSearch, User: f.user, Path: top, Search: &s})
	if err != nil {
		return err
	}
	defer call.Close()
	for call.received <= maxListBytes {
		var m provider.Match
		err := call.recvItem(ctx, &m)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case m.Path != "." && !isLocal(m.Path):
			return f.translate(violation("a match at %.200q", m.Path))
		}
		if err := found(m); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: the matches are too long", provider.ErrLimit)
}

func (f files) Watch(ctx context.Context, dir string, recursive bool) (provider.Watcher, error) {
	call, err := f.ask(ctx, request{Op: opWatch, User: f.user, Path: dir, Recursive: recursive}, &none{})
	if err != nil {
		return nil, err
	}
	return watcher{call}, nil
}

// A watcher implements [provider.Watcher]. Each value on its call is one change.
type watcher struct{ call *call }

func (w watcher) Next(ctx context.Context) (change provider.FileEvent, err error) {
	if err := w.call.recvValue(ctx, &change); err != nil {
		return provider.FileEvent{}, err
	}
	if change.Path != "." && !isLocal(change.Path) {
		return provider.FileEvent{}, w.call.translate(violation("a change at %.200q", change.Path))
	}
	return change, nil
}

func (w watcher) Close() error {
	w.call.Close()
	return nil
}
