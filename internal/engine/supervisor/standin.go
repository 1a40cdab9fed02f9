//go:build linux

package supervisor

import (
	"context"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/memwatch"
)

// standInTimeout bounds each of a stand-in's calls to the agent, which may be hostile.
const standInTimeout = 5 * time.Second

// A standIn takes the owner's place while there is none. Its session with the agent ends the last owner's, and so the
// guest's connections, and refuses new ones. It also reads what the runtime reports, so that the runtime does not wait,
// and holds a guest with its own kernel to its memory limit.
type standIn struct {
	ctx    context.Context
	cancel context.CancelFunc
	// reading counts the goroutines that use the estate's files.
	reading sync.WaitGroup
	// connected is closed once client is set, or never will be.
	connected chan struct{}
	client    *wire.Client
}

// startStandIn returns a stand-in that is at work.
func (s *supervisor) startStandIn(terms Terms) *standIn {
	si := &standIn{connected: make(chan struct{})}
	si.ctx, si.cancel = context.WithCancel(context.Background())
	files := s.estate.files
	si.discard(files[keptLog])
	si.discard(files[keptTrace])
	dial := func() (io.ReadWriteCloser, error) {
		return newPipePair(duplicate(files[keptOutput]), duplicate(files[keptInput])), nil
	}
	if terms.AgentSocket != "" {
		si.discard(files[keptOutput]) // the console
		dial = func() (io.ReadWriteCloser, error) {
			conn, err := handover.Dial(si.ctx, terms.AgentSocket)
			if err != nil {
				return nil, err
			}
			return handover.Lead(conn), nil
		}
	}
	si.reading.Go(func() { si.attend(dial) })

	if conn, _ := s.connectLimiter(); conn != nil { // without a connection, the limiter ends a guest that is too large
		client := limiter.NewClient(conn)
		context.AfterFunc(si.ctx, client.Close)
		go client.ServeKillRequests(si.killLargest)
	}
	if terms.KillThreshold > 0 {
		watch := memwatch.New(terms.KillThreshold)
		watch.GiveUp = func() { _ = unix.Kill(-1, unix.SIGKILL) } // every other process of this PID namespace
		go watch.Run(si.ctx.Done(), terms.Group.Unreclaimable, si.killLargest)
	}
	return si
}

// duplicate returns a file that can be closed without closing file. After a failure it is nil, and so fails every use.
func duplicate(file *os.File) *os.File {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), file.Name())
}

// discard reads file, which may be nil, until the stand-in stops.
func (si *standIn) discard(file *os.File) {
	if file == nil {
		return
	}
	own := duplicate(file)
	context.AfterFunc(si.ctx, func() { own.Close() })
	si.reading.Go(func() {
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{own}) // any error is the end
	})
}

// attend holds a session with the agent until the stand-in stops. A guest that does not answer merely stays cut off.
func (si *standIn) attend(dial func() (io.ReadWriteCloser, error)) {
	markConnected := sync.OnceFunc(func() { close(si.connected) })
	defer markConnected()
	conn, err := dial()
	if err != nil {
		return
	}
	defer conn.Close() // which waits for a read in progress, so that none takes the adopter's bytes
	session, _, err := mux.Connect(si.ctx, conn, wire.Version, new(wire.Outbound).Handle)
	if err != nil {
		return
	}
	defer session.Close()
	si.client = &wire.Client{Session: session, Lost: session.Err}
	markConnected()
	_ = si.client.TakeOver(si.ctx)
	select {
	case <-si.ctx.Done():
	case <-session.Done():
	}
}

// call makes one call to the agent, if that answers in time.
func (si *standIn) call(ask func(context.Context, *wire.Client) error) {
	ctx, cancel := context.WithTimeout(si.ctx, standInTimeout)
	defer cancel()
	select {
	case <-ctx.Done():
		return
	case <-si.connected:
	}
	if si.client != nil {
		_ = ask(ctx, si.client) // each caller has another way to its end
	}
}

// killLargest has the agent kill the process that holds the most memory.
func (si *standIn) killLargest() {
	si.call(func(ctx context.Context, c *wire.Client) error { return c.KillLargest(ctx) })
}

// dismissGuest tells the agent that no host will follow, so that a virtual machine writes out its files and ends. The
// stand-in goes on reading what the runtime reports.
func (si *standIn) dismissGuest() {
	si.call(func(ctx context.Context, c *wire.Client) error {
		defer c.Session.Close()
		return c.Outlive(ctx, wire.Outliving{})
	})
}

// stop returns once the stand-in has let go of the estate's files.
func (si *standIn) stop() {
	si.cancel()
	si.reading.Wait()
}
