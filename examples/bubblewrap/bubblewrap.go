//go:build linux

// Package bubblewrap is a whole provider, to start your own from. It uses only the
// public API, and passes the conformance suite from a module of its own.
//
// It has no limits and no seccomp filter, and the guest has its caller's id. Do not rely on it.
package bubblewrap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/provider/agent"
)

// Provider runs copies of root directories under bwrap.
type Provider struct{}

// Name implements [provider.Provider].
func (Provider) Name() string { return "bubblewrap" }

// Isolation implements [provider.Provider].
func (Provider) Isolation() provider.Isolation { return provider.Container }

// Probe declares only what passes. The library refuses a spec that needs more.
func (Provider) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	version, err := exec.CommandContext(ctx, "bwrap", "--version").Output()
	if err != nil {
		return provider.Capabilities{}, &provider.Obstacle{Reason: err.Error(), Remedy: "install bubblewrap"}
	}
	_, err = agent.Locate(ctx, "", dirs.Cache)
	return provider.Capabilities{
		Version:  strings.TrimSpace(string(version)),
		Features: []provider.Feature{provider.DirImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Ports},
	}, err
}

// Start makes the agent process 1 of a guest, and lets package agent do the rest.
func (Provider) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	program, err := agent.Locate(ctx, "", cfg.Dirs.Cache)
	if err != nil {
		return nil, err
	}
	root, hosts := filepath.Join(cfg.Dirs.Work, "root"), filepath.Join(cfg.Dirs.Work, "hosts")
	err = errors.Join(copyImage(ctx, strings.TrimPrefix(cfg.Image, "dir:"), root), os.WriteFile(hosts, []byte("127.0.0.1 localhost sandbox\n"), 0o644))
	if err != nil {
		return nil, err
	}
	stream, stop, err := start(exec.Command("bwrap", //nolint:noctx // the context bounds only the start
		"--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--hostname", "sandbox", "--cap-add", "ALL",
		"--die-with-parent", "--as-pid-1", "--clearenv",
		"--bind", root, "/", "--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", "--perms", "1777", "--dir", "/tmp",
		"--ro-bind", hosts, "/etc/hosts", "--ro-bind", program, "/dev/.agent", "/dev/.agent", "serve"))
	if err != nil {
		return nil, err
	}
	instance, err := agent.Connect(ctx, stream, agent.Options{
		Info: provider.Info{Dir: filepath.Join("/", cfg.Dir)}, Env: cfg.Env, Observe: cfg.Observe, Stop: stop,
	})
	if err != nil {
		return nil, err
	}
	return instance, nil
}

// Reclaim has nothing to do, since all that a guest holds is in its work directory.
func (Provider) Reclaim(context.Context, provider.Dirs) error { return nil }

func copyImage(ctx context.Context, from, to string) error {
	if _, err := os.Stat(from); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", provider.ErrImageNotFound, from)
	}
	if output, err := exec.CommandContext(ctx, "cp", "-a", from, to).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", provider.ErrBadImage, output)
	}
	return nil
}

type pipes struct {
	io.ReadCloser
	io.WriteCloser
}

func (p pipes) Close() error { return errors.Join(p.ReadCloser.Close(), p.WriteCloser.Close()) }

// start returns the command's input and output, and a function that ends it and waits.
func start(cmd *exec.Cmd) (stream pipes, stop func() error, _ error) {
	var inErr, outErr error
	stream.WriteCloser, inErr = cmd.StdinPipe()
	stream.ReadCloser, outErr = cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return stream, nil, err
	}
	var log strings.Builder
	cmd.Stderr, cmd.SysProcAttr = &log, &syscall.SysProcAttr{Setsid: true}
	started, killed, ended := make(chan error), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		runtime.LockOSThread() // bwrap dies with the thread that started it
		err := cmd.Start()
		if started <- err; err == nil {
			<-killed       // until it is waited for, its id stays its own
			_ = cmd.Wait() // the log says more
		}
	}()
	return stream, func() error {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // the whole group, which may have ended
		close(killed)
		if <-ended; log.Len() > 0 {
			return errors.New(log.String())
		}
		return nil
	}, <-started
}
