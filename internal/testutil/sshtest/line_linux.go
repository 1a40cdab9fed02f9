package sshtest

import (
	"bytes"
	"context"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// loginBytes is more than a login takes, so that a connection which has carried so much is in use.
const loginBytes = 16 << 10

// A Line passes connections on to sshd, late. It does that in this process, since a kernel need not have netem.
type Line struct {
	opts Options
	// Sent counts the bytes towards sshd, and Cuts the connections that have been cut.
	Sent, Cuts atomic.Int64

	// mu guards the rest. open has a function that cuts each connection.
	mu     sync.Mutex
	open   map[net.Conn]func()
	isDown bool
	random *rand.Rand
}

// startLine listens on port 2222 in the network namespace at path, once sshd does on port 22.
func startLine(t testing.TB, path string, opts Options) *Line {
	l := &Line{opts: opts, open: map[net.Conn]func(){}, random: rand.New(rand.NewPCG(1, 2))}
	listening := make(chan net.Listener)
	go func() {
		runtime.LockOSThread() // the thread ends with this goroutine, and stays in the namespace until then
		listener, err := listenIn(t.Context(), path)
		assert.NoError(t, err)
		listening <- listener
		for err == nil {
			var client net.Conn
			if client, err = listener.Accept(); err == nil {
				l.connect(client)
			}
		}
	}()
	listener := <-listening
	require.NotNil(t, listener)
	t.Cleanup(func() {
		listener.Close()
		l.SetDown(true)
	})
	return l
}

// listenIn moves the calling thread into the network namespace at path.
func listenIn(ctx context.Context, path string) (net.Listener, error) {
	namespace, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		conn, err := dialServer()
		if err == nil {
			conn.Close()
			return new(net.ListenConfig).Listen(ctx, "tcp4", "127.0.0.1:2222")
		}
		if time.Now().After(deadline) {
			return nil, err
		}
	}
}

// dialServer makes its socket on the calling thread, which must be in the namespace.
func dialServer() (net.Conn, error) {
	return new(net.Dialer).DialTCP(context.Background(), "tcp4", netip.AddrPort{}, netip.MustParseAddrPort("127.0.0.1:22"))
}

// SetDown cuts all connections and refuses new ones, or lets them through again.
func (l *Line) SetDown(isDown bool) {
	l.mu.Lock()
	l.isDown = isDown
	cuts := slices.Collect(maps.Values(l.open))
	l.mu.Unlock()
	if isDown {
		for _, cut := range cuts {
			cut()
		}
	}
}

func (l *Line) connect(client net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	server, err := dialServer()
	if err != nil {
		client.Close()
		return
	}
	hangUp := func() (wasOpen bool) {
		defer server.Close()
		return client.Close() == nil
	}
	if l.isDown {
		hangUp()
		return
	}
	cut := func() {
		if hangUp() {
			l.Cuts.Add(1)
		}
	}
	l.open[client] = cut
	life := time.Duration(l.random.Int64N(int64(l.opts.CutWithin) + 1))
	cutLater := sync.OnceFunc(func() { time.AfterFunc(life, cut) })
	var carried atomic.Int64
	count := func(n int) {
		if carried.Add(int64(n)) > loginBytes && l.opts.CutWithin > 0 {
			cutLater()
		}
	}
	go func() {
		l.delay(client, server, count)
		hangUp()
	}()
	go func() {
		l.delay(server, client, func(n int) {
			l.Sent.Add(int64(n))
			count(n)
		})
		hangUp()
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.open, client)
	}()
}

// delay copies from one connection to the other, half a round trip late, until from ends.
func (l *Line) delay(to, from net.Conn, count func(int)) {
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, 1024)
	go func() {
		defer close(inFlight)
		buf := make([]byte, 64<<10)
		for {
			n, err := from.Read(buf)
			if err != nil {
				return
			}
			count(n)
			inFlight <- packet{bytes.Clone(buf[:n]), time.Now().Add(l.opts.RoundTrip / 2)}
		}
	}()
	for p := range inFlight {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.data) // the other direction then ends too
	}
}
