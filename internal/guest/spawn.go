//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

func (g *guest) spawn(ctx context.Context, cmd provider.Command, stdout, stderr io.Writer) (child proctable.Child, err error) {
	err = g.gate.pass(ctx, func() error {
		child, err = g.startChild(cmd, stdout, stderr)
		return err
	})
	return child, err
}

func (g *guest) startChild(cmd provider.Command, stdout, stderr io.Writer) (proctable.Child, error) {
	d := g.defaults.Load()
	user, err := d.userOr(cmd.User)
	if err != nil {
		return nil, err
	}
	dir := d.dir
	if cmd.Dir != "" {
		dir = fileops.Files{Dir: d.dir}.Abs(cmd.Dir)
	}
	env := environment(d, cmd, user)
	program, err := query(user, func() (string, error) { return findProgram(cmd.Args[0], dir, env["PATH"]) })
	if err != nil {
		return nil, err
	}
	streams, err := openStdio(cmd, user)
	if err != nil {
		return nil, err
	}
	defer streams.closeChildEnds()

	attr := &syscall.ProcAttr{Dir: dir, Files: streams.childEnds[:], Sys: &syscall.SysProcAttr{
		Credential: user.credential(), Setsid: true, Setctty: cmd.Terminal != nil,
	}}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		attr.Env = append(attr.Env, name+"="+env[name])
	}
	p, err := g.forker.fork(program, cmd.Args, attr, d.processes)
	if err != nil {
		streams.closeOurEnds()
		return nil, explainFork(cmd.Args[0], err)
	}
	g.forker.signalOnRestore(p, unix.Signal(cmd.OnRestore))
	c := newChild(g.forker, p, streams, stdout, stderr)
	if cmd.Terminal != nil && !cmd.Input {
		_ = c.CloseInput() // the command may be over already
	}
	return c, nil
}

func environment(d *defaults, cmd provider.Command, user identity) map[string]string {
	env := map[string]string{"PATH": defaultPath, "HOME": user.home}
	if cmd.Terminal != nil {
		env["TERM"] = "xterm-256color"
	}
	maps.Copy(env, d.env)
	maps.Copy(env, cmd.Env)
	return env
}

// findProgram also checks dir, since a failed fork would not say which was at fault.
func findProgram(name, dir, path string) (string, error) {
	if _, err := os.Stat(dir + "/."); err != nil {
		return "", fmt.Errorf("working directory %q: %w", dir, fileops.Cause(err))
	}
	from := fileops.Files{Dir: dir}
	if strings.Contains(name, "/") {
		if _, err := os.Stat(from.Abs(name)); errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
			return "", fmt.Errorf("%w: %q", provider.ErrCommandNotFound, name)
		}
		return from.Abs(name), nil
	}
	var unusable string
	for _, entry := range filepath.SplitList(path) {
		candidate := from.Abs(filepath.Join(entry, name))
		info, err := os.Stat(candidate)
		switch {
		case err != nil || info.IsDir():
		case info.Mode()&0o111 != 0:
			return candidate, nil
		case unusable == "":
			unusable = candidate
		}
	}
	if unusable != "" {
		return unusable, nil
	}
	return "", fmt.Errorf("%w: %q is not in PATH (%s)", provider.ErrCommandNotFound, name, path)
}

func explainFork(name string, err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("%w: the interpreter or loader that %q needs is missing", provider.ErrCommandNotFound, name)
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.ENOEXEC), errors.Is(err, unix.EISDIR), errors.Is(err, unix.ETXTBSY):
		return fmt.Errorf("%q is %w: %w", name, provider.ErrNotExecutable, err)
	case errors.Is(err, unix.EAGAIN):
		return fmt.Errorf("%w: the sandbox has too many processes to start %q", provider.ErrLimit, name)
	case errors.Is(err, unix.E2BIG):
		return fmt.Errorf("%w: the arguments or environment of %q are too long", provider.ErrLimit, name)
	}
	return fmt.Errorf("start %q: %w", name, err)
}
