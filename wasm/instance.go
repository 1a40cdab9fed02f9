package wasm

import (
	"cmp"
	"context"
	"fmt"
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

var errClosed = fmt.Errorf("%w: the sandbox was closed", provider.ErrDead)

// An instance is one running sandbox. It implements [provider.Instance].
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

// newInstance starts a sandbox. It takes over img, and releases img if it fails.
func newInstance(ctx context.Context, c *compiler, img image, cfg provider.Config) (provider.Instance, error) {
	dir := cmp.Or(cfg.Dir, "/")
	fsys, err := newFilesystem(ctx, cfg, dir)
	if err != nil {
		img.release(c)
		return nil, err
	}
	inst := &instance{
		compiler: c, image: img, info: provider.Info{ImageID: img.id(), Dir: dir, Tracing: completeTracing},
		env: cfg.Env, fsys: fsys,
	}
	inst.workDir = cfg.Dirs.Work
	inst.memory.limit = cfg.Limits.Memory
	inst.commands.limit = int64(cfg.Limits.Processes)
	inst.account = newAccount(&inst.memory)
	inst.table = proctable.New(inst.spawn)
	inst.lifetime, inst.end = context.WithCancelCause(context.Background())
	return inst, nil
}

var completeTracing = provider.Tracing{
	Observer: "host", Coverage: "complete",
	Detail: "A WASI program cannot start another, so the commands are all that ran.",
}

// newFilesystem makes the sandbox's root layer and binds.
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
	if err := makeStandardDirs(ctx, fsys, workDir); err != nil {
		fsys.Close(err)
		return nil, err
	}
	return fsys, nil
}

// makeStandardDirs makes /tmp, the home directory and the working directory.
func makeStandardDirs(ctx context.Context, fsys *jailfs.FS, workDir string) error {
	files := fileops.Files{FS: fsys, Dir: "/"}
	if err := files.Mkdir(ctx, "/tmp", 0o777|fs.ModeSticky); err != nil {
		return err
	}
	if err := files.Mkdir(ctx, home, 0o700); err != nil {
		return err
	}
	if err := files.Mkdir(ctx, workDir, 0o755); err != nil {
		return fmt.Errorf("working directory %q: %w", workDir, err)
	}
	return nil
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
