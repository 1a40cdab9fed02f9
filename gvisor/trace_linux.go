package gvisor

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/provider"
)

// gVisor's kernel, the sentry, sends a trace point for each execve to a socket that the guest has no way to reach. It
// drops a point whose text is too long or is not UTF-8, so the bare system calls are traced as well.

const (
	traceOption                  = "pod-init-config"
	traceConfigName, traceSocket = "trace.json", "trace.sock"
)

// traceConfig is the format of runsc's trace configuration. With so many retries the guest waits for a host that is
// behind, and nothing is dropped.
const traceConfig = `{"trace_session": {"name": "Default", "ignore_missing": true,
"points": [
	{"name": "sentry/execve",
		"context_fields": ["thread_id", "group_id", "parent_thread_group_id", "credentials", "cwd"]},
	{"name": "syscall/sysno/%d/enter", "context_fields": ["thread_id", "group_id"]},
	{"name": "syscall/sysno/%d/enter", "context_fields": ["thread_id", "group_id"]}],
"sinks": [{"name": "remote", "config": {"endpoint": %q, "retries": 1000000000}}]}}`

// configureTrace writes the trace configuration and passes it to runsc, if the sandbox is observed.
func configureTrace(l *container.Launch) error {
	if l.Config.Observe == nil {
		return nil
	}
	for _, name := range []string{traceConfigName, traceSocket} {
		l.Plan.Expose[name] = filepath.Join(l.Config.Dirs.Work, name)
	}
	l.Verb = append([]string{"--" + traceOption, filepath.Join(supervisor.Stage, traceConfigName)}, l.Verb...)
	endpoint := filepath.Join(supervisor.Stage, traceSocket)
	config := fmt.Appendf(nil, traceConfig, unix.SYS_EXECVE, unix.SYS_EXECVEAT, endpoint)
	return os.WriteFile(l.Plan.Expose[traceConfigName], config, 0o600)
}

// A tracer is the [container.StreamTracer] that listens for the sentry's trace points.
type tracer struct {
	// listener is nil in an adopted sandbox.
	listener *net.UnixListener
	// connected is closed once conn is set, and done when the last point has been passed on.
	conn      *net.UnixConn
	connected chan struct{}
	done      chan struct{}
}

// trace is [container.Runtime.Trace].
func trace(l *container.Launch) (container.Tracer, error) {
	listener, err := localsock.Listen("unixpacket", filepath.Join(l.Config.Dirs.Work, traceSocket))
	if err != nil {
		return nil, fmt.Errorf("listen for the sentry's trace: %w", err)
	}
	t := &tracer{listener: listener, connected: make(chan struct{}), done: make(chan struct{})}
	go t.serve(l.Config.Observe)
	return t, nil
}

// traceAdopted is [container.Runtime.TraceAdopted]. The sentry waits unless stream is read, even if nobody observes.
func traceAdopted(l *container.Launch, stream *os.File) (container.Tracer, error) {
	if stream == nil {
		return container.NoTracer{}, nil
	}
	defer stream.Close()
	conn, err := net.FileConn(stream)
	if err != nil {
		return nil, err
	}
	observe := l.Config.Observe
	if observe == nil {
		observe = func(provider.Sighting) {}
	}
	t := &tracer{conn: conn.(*net.UnixConn), connected: make(chan struct{}), done: make(chan struct{})}
	close(t.connected)
	go func() {
		defer close(t.done)
		t.follow(observe)
	}()
	return t, nil
}

func (t *tracer) Begin(*container.Sandbox) provider.Tracing {
	select {
	case <-t.connected: // the sentry connects before it starts the guest
		const detail = "gVisor's kernel reports each execve before the program runs. " +
			"One whose text, with its environment, is not UTF-8 or is over about 200 KiB shows only as an attempt."
		return provider.Tracing{Observer: "sentry", Coverage: "complete", Detail: detail}
	default:
		return provider.Tracing{}
	}
}

func (t *tracer) End() {
	if t.listener != nil {
		t.listener.Close()
	}
	<-t.done
}

func (t *tracer) Stream() syscall.Conn {
	select {
	case <-t.connected:
		return t.conn
	default:
		return nil
	}
}

func (t *tracer) LetGo() {
	if t.Stream() != nil {
		t.conn.Close()
	}
	t.End()
}

// serve accepts the sentry's one connection, and follows it.
func (t *tracer) serve(observe func(provider.Sighting)) {
	defer close(t.done)
	conn, err := t.listener.AcceptUnix()
	t.listener.Close()
	if err != nil {
		return
	}
	if _, err := readPacket(conn); err != nil {
		conn.Close()
		return
	}
	t.conn = conn
	close(t.connected)
	// This is a handshake whose first field, the version, is 1. If it cannot be sent, the next read fails.
	_, _ = conn.Write([]byte{1 << 3, 1})
	t.follow(observe)
}

// follow passes what the sentry sends to observe, until the connection ends.
func (t *tracer) follow(observe func(provider.Sighting)) {
	conn := t.conn
	defer conn.Close()
	var err error
	points := &pointReader{observe: observe, calls: map[uint64]*pendingCalls{}}
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		_ = conn.SetReadDeadline(points.expire(time.Now())) // if this fails, so does the read
		var packet []byte
		if packet, err = readPacket(conn); err == nil {
			points.handlePacket(packet, time.Now())
		}
	}
	points.expire(time.Now().Add(loadTimeout)) // no pending call can be confirmed any more
	if !errors.Is(err, io.EOF) && !errors.Is(err, unix.ECONNRESET) && !errors.Is(err, net.ErrClosed) {
		observe(provider.Sighting{Kind: provider.Missed})
	}
}

// readPacket returns the next packet. It allocates only once a packet has arrived, so an idle sandbox holds no buffer.
func readPacket(conn *net.UnixConn) (packet []byte, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		var size int
		if size, _, err = unix.Recvfrom(int(fd), nil, unix.MSG_PEEK|unix.MSG_TRUNC); err == nil {
			packet = make([]byte, size)
			_, err = unix.Read(int(fd), packet)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case waitErr != nil:
		return nil, waitErr
	case err == nil && len(packet) == 0:
		return nil, io.EOF
	}
	return packet, err
}
