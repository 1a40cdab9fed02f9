package wasm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

// A program yields a compiled module, and a function that releases it.
type program func(context.Context) (*module, func(), error)

// spawn is the sandbox's [proctable.Spawner]. Each command runs in a goroutine.
func (i *instance) spawn(ctx context.Context, cmd provider.Command, stdout, stderr io.Writer) (proctable.Child, error) {
	if len(cmd.SecretFiles) > 0 {
		return nil, fmt.Errorf("%w: a wasm command cannot be given a secret as a file", errors.ErrUnsupported)
	}
	dir := i.info.Dir
	if cmd.Dir != "" {
		dir = fileops.Files{Dir: dir}.Abs(cmd.Dir)
	}
	if _, err := i.fsys.Stat(dir + "/."); err != nil {
		return nil, fmt.Errorf("working directory %q: %w", dir, err)
	}
	if !i.commands.take(1) {
		return nil, fmt.Errorf("%w: the sandbox has too many processes to start %q", provider.ErrLimit, cmd.Args[0])
	}
	program, err := i.findProgram(ctx, cmd.Args[0], dir)
	if err != nil {
		i.commands.give(1)
		return nil, err
	}
	// WASI has no working directory; by convention, programs take it from PWD.
	env := map[string]string{"HOME": home, "PWD": dir}
	maps.Copy(env, i.env)
	maps.Copy(env, cmd.Env)

	c := newChild(i, cmd.Input, stdout, stderr)
	go func() {
		defer close(c.done)
		defer i.commands.give(1)
		c.exit = c.run(program, cmd.Args, env)
	}()
	return c, nil
}

// findProgram finds a command in the image or, if name has a slash, in the sandbox's files.
func (i *instance) findProgram(ctx context.Context, name, dir string) (program, error) {
	if !strings.Contains(name, "/") {
		m, ok := i.image[strings.TrimSuffix(name, extension)]
		if !ok {
			return nil, fmt.Errorf("%w: %q is not in the image, which has %s",
				provider.ErrCommandNotFound, name, strings.Join(i.image.names(), ", "))
		}
		return func(context.Context) (*module, func(), error) { return m, func() {}, nil }, nil
	}
	binary, err := i.readProgram(ctx, name, dir)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return nil, fmt.Errorf("%w: %q", provider.ErrCommandNotFound, name)
	case errors.Is(err, provider.ErrLimit):
		return nil, fmt.Errorf("load %q: %w", name, err)
	case err != nil:
		return nil, fmt.Errorf("%w: %q: %w", provider.ErrNotExecutable, name, err)
	}
	// Compiling is left to the child, so that a timeout covers it.
	return func(ctx context.Context) (*module, func(), error) {
		m, err := i.compiler.acquire(ctx, binary, i.account, func() {})
		binary = nil // the bytes are no longer charged, so they must not be kept while the command runs
		if err != nil {
			return nil, nil, err
		}
		if err := i.account.hold(m); err != nil {
			i.compiler.release(m)
			return nil, nil, err
		}
		return m, func() {
			i.account.drop(m)
			i.compiler.release(m)
		}, nil
	}, nil
}

// readProgram reads a module from the sandbox's files. It charges the bytes that it returns to the sandbox's memory.
func (i *instance) readProgram(ctx context.Context, name, dir string) ([]byte, error) {
	file, info, err := fileops.Files{FS: i.fsys, Dir: dir}.Open(ctx, name, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := checkSize(info.Size); err != nil {
		return nil, err
	}
	if !i.memory.take(info.Size) {
		return nil, fmt.Errorf("%w: the module's %d bytes do not fit in the sandbox's memory", provider.ErrLimit, info.Size)
	}
	binary, err := readModule(file, info.Size)
	if err != nil {
		i.memory.give(info.Size)
		return nil, err
	}
	if err := checkHeader(binary); err != nil {
		i.memory.give(info.Size)
		return nil, err
	}
	return binary, nil
}
