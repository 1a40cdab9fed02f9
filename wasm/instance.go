package wasm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/engine/jailfs"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

const home = "/root"

var errClosed = fmt.Errorf("%w: it was closed", provider.ErrDead)

type instance struct {
	compiler *compiler
	image    image
	info     provider.Info
	env      map[string]string
	workDir  string
	fsys     *jailfs.FS
	table    *proctable.Table
	memory   budget
	account  *account // charges memory for the modules that are run by their paths
	commands budget
	gateway  atomic.Pointer[provider.Gateway]

	lifetime context.Context
	end      context.CancelCauseFunc
	closing  sync.Once
}

func newInstance(ctx context.Context, c *compiler, img image, cfg provider.Config) (provider.Instance, error) {
	dir := cmp.Or(cfg.Dir, "/")
	fsys, err := newFilesystem(ctx, cfg, dir)
	if err != nil {
		img.release(c)
		return nil, err
	}
	inst := &instance{compiler: c, image: img, info: provider.Info{ImageID: img.id(), Dir: dir, Tracing: nothingStarts}, env: cfg.Env, fsys: fsys}
	inst.workDir = cfg.Dirs.Work
	inst.memory.limit, inst.commands.limit = cfg.Limits.Memory, int64(cfg.Limits.Processes)
	inst.account = newAccount(&inst.memory)
	inst.table = proctable.New(inst.spawn)
	inst.lifetime, inst.end = context.WithCancelCause(context.Background())
	return inst, nil
}

var nothingStarts = provider.Tracing{Observer: "host", Coverage: "complete", Detail: "A WASI program cannot start another, so the commands are all that ran."}

func newFilesystem(ctx context.Context, cfg provider.Config, workDir string) (*jailfs.FS, error) {
	root := upperOf(cfg.Dirs.Work, 0)
	if err := os.Mkdir(root, 0o755); err != nil {
		return nil, err
	}
	fsys, err := jailfs.New(root, cfg.Base, cfg.Limits.Disk, cfg.Binds)
	if err != nil {
		return nil, err
	}
	fsys.KeepWhile(cfg.KeepMark)
	files := fileops.Files{FS: fsys, Dir: "/"}
	err = errors.Join(files.Mkdir(ctx, "/tmp", 0o777|fs.ModeSticky), files.Mkdir(ctx, home, 0o700))
	if err == nil {
		if err = files.Mkdir(ctx, workDir, 0o755); err != nil {
			err = fmt.Errorf("working directory %q: %w", workDir, err)
		}
	}
	if err != nil {
		fsys.Close(err)
		return nil, err
	}
	return fsys, nil
}

func (i *instance) Info() provider.Info           { return i.info }
func (i *instance) Processes() provider.Processes { return i.table }
func (i *instance) Done() <-chan struct{}         { return i.lifetime.Done() }
func (i *instance) Err() error                    { return context.Cause(i.lifetime) }

func (i *instance) Close() error {
	i.closing.Do(func() {
		// Readers must hear that the sandbox ended, not that their command was killed.
		i.table.Fail(errClosed)
		i.end(errClosed)
		i.fsys.Close(errClosed)
		i.table.Wait()
		i.image.release(i.compiler)
	})
	return nil
}

func (i *instance) Files(string) provider.Files {
	return files{fileops.Files{FS: i.fsys, Dir: i.info.Dir}, i.fsys}
}

// files shows everything as root's, whoever owns it on the host.
type files struct {
	fileops.Files
	fsys *jailfs.FS
}

func asRoot(info provider.FileInfo) provider.FileInfo {
	info.UID, info.GID = 0, 0
	return info
}

func (f files) Open(ctx context.Context, path string, offset int64) (io.ReadCloser, provider.FileInfo, error) {
	r, info, err := f.Files.Open(ctx, path, offset)
	return r, asRoot(info), err
}

func (f files) Stat(ctx context.Context, path string, followLink bool) (provider.FileInfo, error) {
	info, err := f.Files.Stat(ctx, path, followLink)
	return asRoot(info), err
}

func (f files) List(ctx context.Context, path string) ([]provider.FileInfo, error) {
	list, err := f.Files.List(ctx, path)
	for i := range list {
		list[i] = asRoot(list[i])
	}
	return list, err
}

func (f files) Watch(_ context.Context, dir string, recursive bool) (provider.Watcher, error) {
	return f.fsys.Watch(f.Abs(dir), recursive)
}
