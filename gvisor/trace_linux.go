package gvisor

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// The sentry sends each execve to a socket that the guest has no way to reach. It drops
// one whose text is too long or is not UTF-8, so the bare calls are traced as well.

const (
	traceOption                  = "pod-init-config"
	traceConfigName, traceSocket = "trace.json", "trace.sock"
)

// With so many retries the guest waits for a host that is behind, and nothing is dropped.
const traceConfig = `{"trace_session": {"name": "Default", "ignore_missing": true,
"points": [
	{"name": "sentry/execve", "context_fields": ["thread_id", "group_id", "parent_thread_group_id", "credentials", "cwd"]},
	{"name": "syscall/sysno/%d/enter", "context_fields": ["thread_id", "group_id"]},
	{"name": "syscall/sysno/%d/enter", "context_fields": ["thread_id", "group_id"]}],
"sinks": [{"name": "remote", "config": {"endpoint": %q, "retries": 1000000000}}]}}`

func askForTrace(l *container.Launch) error {
	if l.Config.Observe == nil || !l.Has(traceOption) {
		return nil
	}
	for _, name := range []string{traceConfigName, traceSocket} {
		l.Plan.Expose[name] = filepath.Join(l.Config.Dirs.Work, name)
	}
	l.Verb = append([]string{"--" + traceOption, filepath.Join(supervisor.Stage, traceConfigName)}, l.Verb...)
	config := fmt.Appendf(nil, traceConfig, unix.SYS_EXECVE, unix.SYS_EXECVEAT, filepath.Join(supervisor.Stage, traceSocket))
	return os.WriteFile(l.Plan.Expose[traceConfigName], config, 0o600)
}

type tracer struct {
	listener  *net.UnixListener
	connected chan struct{}
	done      chan struct{}
}

func trace(l *container.Launch) (container.Tracer, error) {
	dir, err := os.Open(l.Config.Dirs.Work)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	// A socket's path is limited to about a hundred bytes.
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), traceSocket)})
	if err != nil {
		return nil, fmt.Errorf("listen for the sentry's trace: %w", err)
	}
	listener.SetUnlinkOnClose(false)
	t := &tracer{listener, make(chan struct{}), make(chan struct{})}
	go t.serve(l.Config.Observe)
	return t, nil
}

func (t *tracer) Begin(*container.Guest) provider.Tracing {
	select {
	case <-t.connected: // the sentry does not start before it has
		return provider.Tracing{Observer: "sentry", Coverage: "complete", Detail: "gVisor's kernel reports each execve before the program runs. " +
			"One whose text, with its environment, is not UTF-8 or is over about 200 KiB shows only as an attempt."}
	default:
		return provider.Tracing{}
	}
}

func (t *tracer) End() {
	t.listener.Close()
	<-t.done
}

func (t *tracer) serve(observe func(provider.Sighting)) {
	defer close(t.done)
	conn, err := t.listener.AcceptUnix()
	if t.listener.Close(); err != nil {
		return
	}
	defer conn.Close()
	if _, err := readPacket(conn); err != nil {
		return
	}
	close(t.connected)
	_, err = conn.Write([]byte{1 << 3, 1}) // a handshake whose first field, the version, is 1
	points := &pointReader{observe: observe, calls: map[uint64]*unconfirmed{}}
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		_ = conn.SetReadDeadline(points.expire(time.Now())) // a read would fail too
		var packet []byte
		if packet, err = readPacket(conn); err == nil {
			points.take(packet, time.Now())
		}
	}
	if points.expire(time.Now().Add(confirmTime)); !errors.Is(err, io.EOF) && !errors.Is(err, unix.ECONNRESET) {
		observe(provider.Sighting{Kind: provider.Missed})
	}
}

// readPacket holds no buffer while it waits.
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
