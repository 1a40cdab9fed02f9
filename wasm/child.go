package wasm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"runtime"
	"slices"
	"time"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/experimental"
	"github.com/tetratelabs/wazero/experimental/sysfs"
	"github.com/tetratelabs/wazero/sys"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

const (
	sigabrt           = 6
	exitNotExecutable = 126
)

// A child is one run of a module.
type child struct {
	instance       *instance
	stdin          *input
	stdout, stderr io.Writer

	running context.Context
	stop    context.CancelCauseFunc
	done    chan struct{}
	exit    provider.Exit // set before done is closed
}

func newChild(inst *instance, openInput bool, stdout, stderr io.Writer) *child {
	c := &child{instance: inst, stdout: stdout, stderr: stderr, done: make(chan struct{})}
	c.running, c.stop = context.WithCancelCause(inst.lifetime)
	c.stdin = &input{process: c.running, closed: !openInput}
	return c
}

// run loads and executes the program, and returns how it ended.
func (c *child) run(program program, args []string, env map[string]string) provider.Exit {
	defer c.stop(nil)
	module, release, err := program(c.running)
	if err != nil {
		return c.exitOf(err, args[0], provider.Exit{ExitCode: exitNotExecutable})
	}
	defer release()
	err = c.execute(module, args, env)
	return c.exitOf(err, args[0], provider.Killed(sigabrt)) // any other error is a trap
}

// exitOf turns the result of loading or executing the program name into an exit. If err is neither a kill nor
// an exit code, exitOf prints err to the command's standard error and returns failure.
func (c *child) exitOf(err error, name string, failure provider.Exit) provider.Exit {
	status, exited := errors.AsType[*sys.ExitError](err)
	switch {
	case c.running.Err() != nil:
		exit := provider.Killed(provider.SIGKILL)
		exit.OutOfMemory = errors.Is(context.Cause(c.running), provider.ErrOutOfMemory)
		return exit
	case err == nil:
		return provider.Exit{}
	case exited:
		return provider.Exit{ExitCode: int(min(status.ExitCode(), 255))}
	}
	fmt.Fprintf(c.stderr, "%s: %s\n", name, printable.Line(err.Error()))
	return failure
}

// execute instantiates m and calls its entry point. It charges the instance, its memory and its stack to the sandbox.
func (c *child) execute(m *module, args []string, env map[string]string) (err error) {
	if !c.instance.memory.take(m.instanceSize) {
		c.stop(provider.ErrOutOfMemory)
		return provider.ErrOutOfMemory
	}
	defer c.instance.memory.give(m.instanceSize)
	stack := &callStack{budget: &c.instance.memory}
	defer stack.release()
	memory := &linearMemory{budget: &c.instance.memory, exhausted: func() { c.stop(provider.ErrOutOfMemory) }}
	defer memory.release()
	defer func() {
		// wazero panics when it is refused a module's initial memory.
		if failure := recover(); failure != nil {
			err = fmt.Errorf("cannot instantiate the module: %v", failure)
		}
	}()
	guestFS := &wasiFS{fsys: c.instance.fsys, open: map[*wasiFile]struct{}{}}
	defer guestFS.closeAll()

	config := wazero.NewModuleConfig().WithName("").WithStartFunctions().WithArgs(args...).
		WithStdin(c.stdin).WithStdout(c.stdout).WithStderr(c.stderr).
		WithFSConfig(wazero.NewFSConfig().(sysfs.FSConfig).WithSysFSMount(guestFS, "/")).
		WithSysWalltime().WithSysNanotime().WithNanosleep(c.sleep).WithOsyield(runtime.Gosched).
		WithRandSource(rand.Reader)
	for _, name := range slices.Sorted(maps.Keys(env)) {
		config = config.WithEnv(name, env[name])
	}
	ctx := experimental.WithMemoryAllocator(context.WithValue(c.running, wasiFSKey{}, guestFS), memory)
	ctx = context.WithValue(ctx, stdinKey{}, c.stdin)
	ctx = context.WithValue(ctx, connectionsKey{}, &connections{instance: c.instance, open: map[int32]net.Conn{}})
	ctx = context.WithValue(ctx, callStackKey{}, stack)
	instantiated, err := c.instance.compiler.runtime.InstantiateModule(ctx, m.code, config)
	if err != nil {
		return err
	}
	defer instantiated.Close(ctx)
	if start := instantiated.ExportedFunction(startExport); start != nil {
		if err := stack.call(ctx, start); err != nil {
			return err
		}
	}
	if err := stack.call(ctx, instantiated.ExportedFunction("_start")); err != nil {
		return err
	}
	return instantiated.Close(ctx)
}

// sleep is the guest's nanosleep, which ends early if the command is killed.
func (c *child) sleep(nanoseconds int64) {
	select {
	case <-time.After(time.Duration(nanoseconds)):
	case <-c.running.Done():
	}
}

func (c *child) PID() int { return 0 }

func (c *child) Input(ctx context.Context, data []byte) error { return c.stdin.write(ctx, data) }

func (c *child) CloseInput() error {
	c.stdin.close()
	return nil
}

func (c *child) Signal(sig provider.Signal) error {
	if sig != provider.SIGKILL {
		return errors.ErrUnsupported
	}
	c.stop(nil)
	return nil
}

func (c *child) Resize(provider.WindowSize) error { return errors.ErrUnsupported }

func (c *child) Kill(ctx context.Context) error {
	c.stop(nil)
	select {
	case <-c.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *child) Wait() provider.Exit {
	<-c.done
	return c.exit
}
