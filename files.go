package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// MaxReadFile is the size of the largest file that [Files.ReadFile] returns.
const MaxReadFile = 256 << 20

// Files is a sandbox's filesystem, as one of its users sees it. Paths use
// slashes, are relative to the sandbox's directory unless absolute, and resolve
// inside the guest. Names and contents are bytes. Errors are [*fs.PathError].
type Files struct {
	box  *box
	user string
}

func (b *box) Files() Files { return Files{box: b} }

// As returns the filesystem as another user, such as "root", sees it.
func (f Files) As(user string) Files { return Files{f.box, user} }

// reads are the operations that a sandbox which is held still takes.
var reads = []string{"open", "stat", "lstat", "list", "copy out"}

// do checks an operation's paths, runs it, and names the first path in an error.
func (f Files) do(op string, run func(provider.Files) error, paths ...string) error {
	defer f.box.use()()
	err := f.box.requireUser(f.user)
	if err == nil && !slices.Contains(reads, op) {
		err = f.box.takesWork()
	}
	if err == nil && (slices.Contains(paths, "") || checkText(append(paths, f.user)...) != nil) {
		err = fmt.Errorf("%w path: empty, or with a NUL byte: %w", ErrInvalid, fs.ErrInvalid)
	}
	if err == nil {
		err = run(f.box.instance.Files(f.user))
	}
	return f.box.pathError(op, paths[0], err)
}

// pass is do for an operation that is decided on: any that moves contents or changes a file.
func (f Files) pass(ctx context.Context, action audit.Action, run func(provider.Files, *receipt) error, paths ...string) error {
	return f.do(action.Op, func(files provider.Files) error {
		action.Kind, action.User, action.Path = audit.File, f.user, f.box.abs(action.Path)
		receipt, err := f.box.pass(ctx, action)
		if err != nil {
			return err
		}
		if err := f.box.takesWork(); err != nil && !slices.Contains(reads, action.Op) { // the decision may have taken long
			return receipt.ends(err)
		}
		if err = run(files, receipt); err == nil && action.Op == "open" {
			return nil // it ends with its reader
		}
		return receipt.ends(f.box.explain(err))
	}, paths...)
}

// abs is how a guest's path is put to the gate. Links in it may still lead elsewhere.
func (b *box) abs(name string) string { return path.Clean(fileops.Files{Dir: b.info.Dir}.Abs(name)) }

func octal(mode fs.FileMode) string {
	if mode == 0 {
		return ""
	}
	bits := uint32(mode.Perm())
	for i, special := range []fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if mode&special != 0 {
			bits |= 0o1000 << i
		}
	}
	return fmt.Sprintf("%04o", bits)
}

func (b *box) pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: b.explain(err)}
}

// Open streams a regular file. The context bounds the reads too.
func (f Files) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	r, _, err := f.open(ctx, path, 0)
	return r, err
}

func (f Files) open(ctx context.Context, path string, offset int64) (r io.ReadCloser, info FileInfo, err error) {
	err = f.pass(ctx, audit.Action{Op: "open", Path: path}, func(files provider.Files, receipt *receipt) error {
		contents, stat, err := files.Open(ctx, path, offset)
		r, info = guestReader{contents, receipt, path}, stat
		return err
	}, path)
	if err != nil {
		return nil, FileInfo{}, err
	}
	return r, info, nil
}

type guestReader struct {
	io.ReadCloser
	receipt *receipt
	path    string
}

func (r guestReader) Read(p []byte) (int, error) {
	defer r.receipt.box.use()()
	n, err := r.ReadCloser.Read(p)
	if r.receipt.sent.Add(int64(n)); err == nil || err == io.EOF { // only a bare EOF is the end of the file
		return n, err
	}
	return n, r.receipt.ends(r.receipt.box.pathError("read", r.path, err))
}

func (r guestReader) Close() error {
	defer r.receipt.done(audit.Outcome{}, nil)
	return r.ReadCloser.Close()
}

// ReadFile returns a whole file, or [ErrLimit] if it is larger than [MaxReadFile].
func (f Files) ReadFile(ctx context.Context, path string) ([]byte, error) {
	r, info, err := f.open(ctx, path, 0)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	if info.Size <= MaxReadFile {
		// The guest may have lied about the size.
		if data, err := io.ReadAll(io.LimitReader(r, MaxReadFile+1)); len(data) <= MaxReadFile {
			return data, err
		}
	}
	return nil, f.box.pathError("read", path, fmt.Errorf("%w: larger than %s; stream it with Open", ErrLimit, formatBytes(MaxReadFile)))
}

// Write replaces a file with all of r, or leaves it as it was. It creates
// missing parents. A zero mode keeps the old one, or gives a new file 0644.
func (f Files) Write(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	return f.write(ctx, audit.Action{Op: "write", Path: path}, r, mode)
}

func (f Files) write(ctx context.Context, action audit.Action, r io.Reader, mode fs.FileMode) error {
	action.Mode = octal(mode)
	return f.pass(ctx, action, func(files provider.Files, receipt *receipt) error {
		return files.Write(ctx, action.Path, countingReader{r, &receipt.received}, mode)
	}, action.Path)
}

// WriteFile is [Files.Write] for data in memory.
func (f Files) WriteFile(ctx context.Context, path string, data []byte, mode fs.FileMode) error {
	return f.Write(ctx, path, bytes.NewReader(data), mode)
}

// Stat describes a file, following links.
func (f Files) Stat(ctx context.Context, path string) (FileInfo, error) {
	return f.stat(ctx, "stat", path, true)
}

// Lstat describes a file, or the link itself.
func (f Files) Lstat(ctx context.Context, path string) (FileInfo, error) {
	return f.stat(ctx, "lstat", path, false)
}

func (f Files) stat(ctx context.Context, op, path string, follow bool) (info FileInfo, err error) {
	err = f.do(op, func(files provider.Files) error {
		info, err = files.Stat(ctx, path, follow)
		return err
	}, path)
	return info, err
}

// List describes a directory's entries, sorted by name, without following links.
func (f Files) List(ctx context.Context, dir string) (list []FileInfo, err error) {
	err = f.do("list", func(files provider.Files) error {
		list, err = files.List(ctx, dir)
		return err
	}, dir)
	slices.SortFunc(list, func(a, b FileInfo) int { return strings.Compare(a.Name, b.Name) })
	return list, err
}

// Mkdir creates a directory and its parents, if they are missing. A zero mode gives 0755.
func (f Files) Mkdir(ctx context.Context, dir string, mode fs.FileMode) error {
	if mode == 0 {
		mode = 0o755
	}
	return f.pass(ctx, audit.Action{Op: "mkdir", Path: dir, Mode: octal(mode)}, func(files provider.Files, _ *receipt) error {
		return files.Mkdir(ctx, dir, mode)
	}, dir)
}

// Rename moves a file or directory, replacing a file at the new path.
func (f Files) Rename(ctx context.Context, from, to string) error {
	return f.pass(ctx, audit.Action{Op: "rename", Path: to, Source: f.box.abs(from)}, func(files provider.Files, _ *receipt) error {
		return files.Rename(ctx, from, to)
	}, from, to)
}

// Remove deletes a file, a link or an empty directory.
func (f Files) Remove(ctx context.Context, path string) error {
	return f.pass(ctx, audit.Action{Op: "remove", Path: path}, func(files provider.Files, _ *receipt) error {
		return files.Remove(ctx, path, false)
	}, path)
}

// RemoveAll deletes a tree. It is not an error if there is none.
func (f Files) RemoveAll(ctx context.Context, path string) error {
	return f.pass(ctx, audit.Action{Op: "remove", Path: path, Mode: "recursive"}, func(files provider.Files, _ *receipt) error {
		return files.Remove(ctx, path, true)
	}, path)
}

// Chmod sets a file's permission, setuid, setgid and sticky bits.
func (f Files) Chmod(ctx context.Context, path string, mode fs.FileMode) error {
	return f.pass(ctx, audit.Action{Op: "chmod", Path: path, Mode: cmp.Or(octal(mode), "0000")}, func(files provider.Files, _ *receipt) error {
		return files.Chmod(ctx, path, mode)
	}, path)
}

// Chown gives a file, or a link itself, to other ids. It needs an engine that has users.
func (f Files) Chown(ctx context.Context, path string, uid, gid int) error {
	return f.pass(ctx, audit.Action{Op: "chown", Path: path, Mode: fmt.Sprint(uid, ":", gid)}, func(files provider.Files, _ *receipt) error {
		if err := f.box.require(provider.Users); err != nil {
			return err
		}
		return files.Chown(ctx, path, uid, gid)
	}, path)
}

// SetAttribute sets one of [FileInfo.Attributes], which a Write of the file then drops. Wasm has none.
func (f Files) SetAttribute(ctx context.Context, path, name, value string) error {
	return f.pass(ctx, audit.Action{Op: "set attribute", Path: path, Source: name}, func(files provider.Files, _ *receipt) error {
		setter, ok := files.(provider.AttributeSetter)
		switch {
		case !ok:
			return errors.ErrUnsupported
		case !strings.HasPrefix(name, "user."):
			return invalid("attribute", fmt.Errorf(`%.64q must start with "user."`, name))
		}
		return setter.SetAttribute(ctx, path, name, value)
	}, path, name)
}

// Symlink makes path a symbolic link to target.
func (f Files) Symlink(ctx context.Context, target, path string) error {
	return f.pass(ctx, audit.Action{Op: "symlink", Path: path, Source: target}, func(files provider.Files, _ *receipt) error {
		return files.Symlink(ctx, target, path)
	}, path, target)
}

// Link makes path a hard link to target.
func (f Files) Link(ctx context.Context, target, path string) error {
	return f.pass(ctx, audit.Action{Op: "link", Path: path, Source: f.box.abs(target)}, func(files provider.Files, _ *receipt) error {
		return files.Link(ctx, target, path)
	}, path, target)
}

// Watch reports the changes in a directory, or in its whole tree, that follow
// its return. The context bounds the start only; close the watcher when done.
func (f Files) Watch(ctx context.Context, dir string, recursive bool) (Watcher, error) {
	var watcher Watcher
	err := f.do("watch", func(files provider.Files) (err error) {
		watcher, err = files.Watch(ctx, dir, recursive)
		return err
	}, dir)
	if err != nil {
		return nil, err
	}
	return guestWatcher{watcher, f.box}, nil
}

type guestWatcher struct {
	Watcher
	box *box
}

func (w guestWatcher) Next(ctx context.Context) (FileEvent, error) {
	change, err := w.Watcher.Next(ctx)
	return change, w.box.explain(err)
}
