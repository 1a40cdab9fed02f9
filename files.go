package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/sys/fsview"
	"github.com/sandbox/sandbox/internal/sys/hostcopy"
	"github.com/sandbox/sandbox/provider"
)

// MaxReadFile is the size of the largest file that [Files.ReadFile] returns.
const MaxReadFile = 256 << 20

// Files is a sandbox's filesystem, as one of its users sees it. Paths use
// slashes, are relative to the sandbox's directory unless absolute, and resolve
// inside the guest. Names and contents are bytes. Errors are [*fs.PathError].
type Files struct {
	host fileHost
	user string
}

// A fileHost is what [Files] needs of a sandbox.
type fileHost interface {
	// withFiles runs one operation on the guest's files, as a user, if the sandbox's state allows op.
	withFiles(user string, op lifecycle.Operation, run func(provider.Files) error) error
	// passFile has the gate decide on an action, and then checks the state again.
	passFile(ctx context.Context, op lifecycle.Operation, action audit.Action) (*gate.Receipt, error)
	// abs returns a guest's path as the gate sees it.
	abs(name string) string
	// require fails unless the engine has a feature.
	require(Feature) error
	// use and explain are the lifecycle's Use and Explain, for what outlasts one operation.
	use() (done func())
	explain(error) error
	// copier returns the limits on copies to and from the host.
	copier() hostcopy.Copier
}

func (g *guest) Files() Files { return Files{host: g} }

func (g *guest) withFiles(user string, op lifecycle.Operation, run func(provider.Files) error) error {
	defer g.life.Use()()
	if err := g.checkAs(user, op); err != nil {
		return err
	}
	return run(g.instance.Files(user))
}

func (g *guest) passFile(ctx context.Context, op lifecycle.Operation, action audit.Action) (*gate.Receipt, error) {
	receipt, err := g.gate.Pass(ctx, action)
	if err != nil {
		return nil, err
	}
	if err := g.life.Check(op); err != nil { // the decision may have taken long
		return nil, receipt.Finish(err)
	}
	return receipt, nil
}

func (g *guest) abs(name string) string  { return g.description.Get().Abs(name) }
func (g *guest) use() (done func())      { return g.life.Use() }
func (g *guest) explain(err error) error { return g.life.Explain(err) }

func (g *guest) copier() hostcopy.Copier {
	return hostcopy.Copier{MaxOut: g.core.cfg.MaxCopyOut, CheckPath: g.core.checkHostPath}
}

// As returns the filesystem as another user, such as "root", sees it.
func (f Files) As(user string) Files { return Files{f.host, user} }

// classOf returns what an operation on files is to the lifecycle.
func classOf(op string) lifecycle.Operation {
	switch op {
	case "open", "stat", "lstat", "list", "search", "copy out":
		return lifecycle.Read
	}
	return lifecycle.Work
}

// run checks an operation's paths, runs it, and names the first path in an error.
func (f Files) run(op string, run func(provider.Files) error, paths ...string) error {
	err := f.host.withFiles(f.user, classOf(op), func(files provider.Files) error {
		if slices.Contains(paths, "") || description.CheckText(append(paths, f.user)...) != nil {
			return fmt.Errorf("%w path: empty, or with a NUL byte: %w", ErrInvalid, fs.ErrInvalid)
		}
		return run(files)
	})
	return f.pathError(op, paths[0], err)
}

// runGated is like run, but first has the gate decide. It is for any operation that moves contents or changes a file.
func (f Files) runGated(
	ctx context.Context, action audit.Action, run func(provider.Files, *gate.Receipt) error, paths ...string,
) error {
	return f.run(action.Op, func(files provider.Files) error {
		action.Kind = audit.File
		action.User = f.user
		action.Path = f.host.abs(action.Path)
		receipt, err := f.host.passFile(ctx, classOf(action.Op), action)
		if err != nil {
			return err
		}
		err = run(files, receipt)
		if err == nil && action.Op == "open" {
			return nil // the reader records the outcome
		}
		return receipt.Finish(f.host.explain(err))
	}, paths...)
}

// change is like runGated, for an operation that has no bytes to count on its receipt.
func (f Files) change(ctx context.Context, action audit.Action, run func(provider.Files) error, paths ...string) error {
	return f.runGated(ctx, action, func(files provider.Files, _ *gate.Receipt) error { return run(files) }, paths...)
}

func (f Files) pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: f.host.explain(err)}
}

// Open streams a regular file. The context bounds the reads too.
func (f Files) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	r, _, err := f.open(ctx, path, 0)
	return r, err
}

func (f Files) open(ctx context.Context, path string, offset int64) (r io.ReadCloser, info FileInfo, _ error) {
	action := audit.Action{Op: "open", Path: path}
	err := f.runGated(ctx, action, func(files provider.Files, receipt *gate.Receipt) error {
		contents, stat, err := files.Open(ctx, path, offset)
		r = guestReader{ReadCloser: contents, files: f, receipt: receipt, path: path}
		info = stat
		return err
	}, path)
	if err != nil {
		return nil, FileInfo{}, err
	}
	return r, info, nil
}

// A guestReader counts what it reads, and records the outcome when it fails or is closed.
type guestReader struct {
	io.ReadCloser
	files   Files
	receipt *gate.Receipt
	path    string
}

func (r guestReader) Read(p []byte) (int, error) {
	defer r.files.host.use()()
	n, err := r.ReadCloser.Read(p)
	r.receipt.Sent.Add(int64(n))
	if err == nil || err == io.EOF { // only a bare EOF is the end of the file
		return n, err
	}
	return n, r.receipt.Finish(r.files.pathError("read", r.path, err))
}

func (r guestReader) Close() error {
	defer r.receipt.Record(audit.Outcome{}, nil)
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
		data, err := io.ReadAll(io.LimitReader(r, MaxReadFile+1)) // the guest may have lied about the size
		if len(data) <= MaxReadFile {
			return data, err
		}
	}
	tooLarge := fmt.Errorf("%w: larger than %s; stream it with Open", ErrLimit, description.FormatBytes(MaxReadFile))
	return nil, f.pathError("read", path, tooLarge)
}

// Write replaces a file with all of r, or leaves it as it was. It creates
// missing parents. A zero mode keeps the old one, or gives a new file 0644.
func (f Files) Write(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	return f.write(ctx, audit.Action{Op: "write", Path: path}, r, mode)
}

func (f Files) write(ctx context.Context, action audit.Action, r io.Reader, mode fs.FileMode) error {
	action.Mode = gate.Octal(mode)
	return f.runGated(ctx, action, func(files provider.Files, receipt *gate.Receipt) error {
		return files.Write(ctx, action.Path, hostcopy.Counting(r, &receipt.Received), mode)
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
	err = f.run(op, func(files provider.Files) error {
		info, err = files.Stat(ctx, path, follow)
		return err
	}, path)
	return info, err
}

// List describes a directory's entries, sorted by name, without following links.
func (f Files) List(ctx context.Context, dir string) (list []FileInfo, err error) {
	err = f.run("list", func(files provider.Files) error {
		list, err = files.List(ctx, dir)
		return err
	}, dir)
	slices.SortFunc(list, func(a, b FileInfo) int { return strings.Compare(a.Name, b.Name) })
	return list, err
}

// Mkdir creates a directory and its parents, if they are missing. A zero mode gives 0755.
func (f Files) Mkdir(ctx context.Context, dir string, mode fs.FileMode) error {
	mode = cmp.Or(mode, 0o755)
	action := audit.Action{Op: "mkdir", Path: dir, Mode: gate.Octal(mode)}
	return f.change(ctx, action, func(files provider.Files) error { return files.Mkdir(ctx, dir, mode) }, dir)
}

// Rename moves a file or directory, replacing a file at the new path.
func (f Files) Rename(ctx context.Context, from, to string) error {
	action := audit.Action{Op: "rename", Path: to, Source: f.host.abs(from)}
	return f.change(ctx, action, func(files provider.Files) error { return files.Rename(ctx, from, to) }, from, to)
}

// Remove deletes a file, a link or an empty directory.
func (f Files) Remove(ctx context.Context, path string) error {
	action := audit.Action{Op: "remove", Path: path}
	return f.change(ctx, action, func(files provider.Files) error { return files.Remove(ctx, path, false) }, path)
}

// RemoveAll deletes a tree. It is not an error if there is none.
func (f Files) RemoveAll(ctx context.Context, path string) error {
	action := audit.Action{Op: "remove", Path: path, Mode: "recursive"}
	return f.change(ctx, action, func(files provider.Files) error { return files.Remove(ctx, path, true) }, path)
}

// Chmod sets a file's permission, setuid, setgid and sticky bits.
func (f Files) Chmod(ctx context.Context, path string, mode fs.FileMode) error {
	action := audit.Action{Op: "chmod", Path: path, Mode: cmp.Or(gate.Octal(mode), "0000")}
	return f.change(ctx, action, func(files provider.Files) error { return files.Chmod(ctx, path, mode) }, path)
}

// Chown gives a file, or a link itself, to other ids. It needs an engine that has users.
func (f Files) Chown(ctx context.Context, path string, uid, gid int) error {
	action := audit.Action{Op: "chown", Path: path, Mode: fmt.Sprint(uid, ":", gid)}
	return f.change(ctx, action, func(files provider.Files) error {
		if err := f.host.require(provider.Users); err != nil {
			return err
		}
		return files.Chown(ctx, path, uid, gid)
	}, path)
}

// SetAttribute sets one of [FileInfo.Attributes], which a Write of the file then drops. Wasm has none.
func (f Files) SetAttribute(ctx context.Context, path, name, value string) error {
	action := audit.Action{Op: "set attribute", Path: path, Source: name}
	return f.change(ctx, action, func(files provider.Files) error {
		setter, ok := files.(provider.AttributeSetter)
		if !ok {
			return errors.ErrUnsupported
		}
		if !strings.HasPrefix(name, "user.") {
			return errs.Invalidf("attribute", `%.64q must start with "user."`, name)
		}
		return setter.SetAttribute(ctx, path, name, value)
	}, path, name)
}

// SetModTime sets when a file was last changed and read.
func (f Files) SetModTime(ctx context.Context, path string, modified time.Time) error {
	return f.change(ctx, audit.Action{Op: "set time", Path: path}, func(files provider.Files) error {
		setter, ok := files.(provider.TimeSetter)
		if !ok {
			return errors.ErrUnsupported
		}
		return setter.SetModTime(ctx, path, modified)
	}, path)
}

// Symlink makes path a symbolic link to target.
func (f Files) Symlink(ctx context.Context, target, path string) error {
	action := audit.Action{Op: "symlink", Path: path, Source: target}
	symlink := func(files provider.Files) error { return files.Symlink(ctx, target, path) }
	return f.change(ctx, action, symlink, path, target)
}

// Link makes path a hard link to target.
func (f Files) Link(ctx context.Context, target, path string) error {
	action := audit.Action{Op: "link", Path: path, Source: f.host.abs(target)}
	link := func(files provider.Files) error { return files.Link(ctx, target, path) }
	return f.change(ctx, action, link, path, target)
}

// Watch reports the changes in a directory, or in its whole tree, that follow
// its return. The context bounds the start only; close the watcher when done.
func (f Files) Watch(ctx context.Context, dir string, recursive bool) (Watcher, error) {
	var watcher Watcher
	err := f.run("watch", func(files provider.Files) (err error) {
		watcher, err = files.Watch(ctx, dir, recursive)
		return err
	}, dir)
	if err != nil {
		return nil, err
	}
	return guestWatcher{watcher, f.host}, nil
}

// A guestWatcher gives the cause of the sandbox's end when that ends the watch.
type guestWatcher struct {
	Watcher
	host fileHost
}

func (w guestWatcher) Next(ctx context.Context) (FileEvent, error) {
	change, err := w.Watcher.Next(ctx)
	return change, w.host.explain(err)
}

// FS returns a read-only view of a guest directory, for [fs.WalkDir],
// [net/http.FileServerFS] and the like. The context bounds every use of it. As
// with [os.DirFS], links may lead elsewhere in the guest.
func (f Files) FS(ctx context.Context, dir string) fs.FS {
	return fsview.New(ctx, dir, fsview.Source{
		Stat: f.Stat, Lstat: f.Lstat, List: f.List, ReadFile: f.ReadFile, Open: f.open,
	})
}

// CopyIn copies a host file to guestPath, or merges a host directory's contents
// into it. Links inside a directory are copied as links, never followed.
func (f Files) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	source, err := f.host.copier().OpenSource(hostPath)
	if err != nil {
		return err
	}
	defer source.Close()
	action := audit.Action{Op: "copy in", Path: guestPath, Source: source.Path, Mode: gate.Octal(source.FileMode)}
	return f.runGated(ctx, action, func(files provider.Files, receipt *gate.Receipt) error {
		return source.CopyTo(ctx, files, guestPath, &receipt.Received)
	}, guestPath)
}

// CopyOut copies a guest file to hostPath, or merges a guest directory's
// contents into it. Nothing is written outside hostPath, nothing is setuid, and
// no more than [Config.MaxCopyOut] is taken. Links are copied as links and may
// point anywhere: read the result through an [os.Root], and never name a
// hostPath below one. A hostPath that is itself a link is refused.
func (f Files) CopyOut(ctx context.Context, guestPath, hostPath string) error {
	info, err := f.Stat(ctx, guestPath)
	if err != nil {
		return err
	}
	if hostPath, err = filepath.Abs(hostPath); err != nil {
		return err
	}
	action := audit.Action{Op: "copy out", Path: guestPath, Target: hostPath}
	return f.runGated(ctx, action, func(files provider.Files, receipt *gate.Receipt) error {
		return f.host.copier().CopyOut(ctx, files, guestPath, info.Mode, hostPath, &receipt.Sent)
	}, guestPath)
}
