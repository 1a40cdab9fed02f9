package far

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/provider"
)

const (
	// idlePatience takes the place of the near side's patience in a session that has no sandbox.
	idlePatience = 10 * time.Second
	// acceptPause follows a failure to accept, such as a lack of descriptors.
	acceptPause = 100 * time.Millisecond
	// farewellTime is how long the near side has to learn that the session has ended.
	farewellTime = 2 * time.Second
)

// Options are what a holder has of its machine.
type Options struct {
	Providers []provider.Provider
	// MemoryDir and MaxCache are as in a manager's configuration, and must be set.
	MemoryDir string
	MaxCache  int64
}

// A holder serves one session. It is a [wire.Workload] and a [wire.Extension].
type holder struct {
	opts    Options
	state   *state.Dir
	engines engine.Set
	// held is the session's sandbox. It is set once, and then hasSandbox is closed.
	held       atomic.Pointer[held]
	hasSandbox chan struct{}
}

// Hold is the work of a process that has [HolderVariable], and a listening socket as its standard input. It returns
// when the near side ends the session or stays away too long, or when ctx ends. A sandbox's files are then kept.
func Hold(ctx context.Context, opts Options) error {
	var hello via.Hello
	if err := json.Unmarshal([]byte(os.Getenv(HolderVariable)), &hello); err != nil {
		return err
	}
	os.Unsetenv(HolderVariable) // it is not for the programs that this one starts
	inherited, err := net.FileListener(os.Stdin)
	if err != nil {
		return err
	}
	defer inherited.Close()
	dir, err := openState()
	if err != nil {
		return err
	}
	defer os.Remove(socketOf(dir, hello.Session))

	h := &holder{opts: opts, state: dir, engines: engine.NewSet(opts.Providers, dir), hasSandbox: make(chan struct{})}
	stream := tether.New()
	var connections sync.WaitGroup
	go answerConnections(inherited.(*net.UnixListener), stream, &connections)
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = wire.Serve(stream, h) // it ends with the stream
	}()

	h.awaitEnd(ctx, stream, served, hello.Patience)
	if s := h.held.Load(); s != nil {
		err = s.release(ctx, errGivenUp)
	}
	stream.End()
	bidFarewell(&connections)
	return errors.Join(err, h.tidy(ctx))
}

var errGivenUp = errors.New("the far side was told to stop, or its near side stayed away")

// answerConnections lets each connection take over the stream.
func answerConnections(listener *net.UnixListener, stream *tether.Stream, connections *sync.WaitGroup) {
	for {
		conn, err := localsock.Accept(listener)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptPause)
			continue
		}
		connections.Go(func() { _ = stream.Answer(conn) }) // the near side connects again
	}
}

// awaitEnd returns when the session is over.
func (h *holder) awaitEnd(ctx context.Context, stream *tether.Stream, served <-chan struct{}, patience time.Duration) {
	for {
		limit := min(patience, idlePatience)
		if s := h.held.Load(); s != nil && !s.isReleased() {
			limit = patience
		}
		if stream.Silence() > limit {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-served:
			return
		case <-time.After(time.Second):
		}
	}
}

// bidFarewell waits for the near side to hang up.
func bidFarewell(connections *sync.WaitGroup) {
	done := make(chan struct{})
	go func() {
		connections.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(farewellTime):
	}
}

// Kinds implements [wire.Extension].
func (*holder) Kinds() wire.Kinds { return via.Kinds }

// ServeExtension implements [wire.Extension].
func (h *holder) ServeExtension(ctx context.Context, name string, c wire.Call) error {
	switch name {
	case via.CallProbe:
		return wire.Answer(ctx, c, func(engine string) (via.Probed, error) { return h.probe(ctx, engine) })
	case via.CallCreate:
		return acknowledge(ctx, c, func(id via.Sandbox) error { return h.create(ctx, id) })
	case via.CallSalvage:
		return wire.Answer(ctx, c, func(id via.Sandbox) (int, error) { return h.salvage(ctx, id) })
	case via.CallEnd:
		return acknowledge(ctx, c, func(end via.End) error { return h.end(ctx, end) })
	}
	s := h.held.Load()
	if s == nil {
		return fmt.Errorf("%w: the call %.40q, with no sandbox", errors.ErrUnsupported, name)
	}
	return s.serve(ctx, name, c)
}

// acknowledge is [wire.Answer] for a call that has no result.
func acknowledge[Args any](ctx context.Context, c wire.Call, serve func(Args) error) error {
	return wire.Answer(ctx, c, func(args Args) (via.None, error) { return via.None{}, serve(args) })
}

// instance waits for the session's sandbox to run. The near side makes none of an agent's calls before that.
func (h *holder) instance() provider.Instance {
	<-h.hasSandbox
	s := h.held.Load()
	<-s.started
	return s.instance
}

// Processes implements [wire.Workload].
func (h *holder) Processes() provider.Processes { return h.instance().Processes() }

// Files implements [wire.Workload].
func (h *holder) Files(_ context.Context, user string) (provider.Files, error) {
	return h.instance().Files(user), nil
}

// Dial implements [wire.Workload].
func (h *holder) Dial(ctx context.Context, port int) (wire.HalfCloser, error) {
	dialer, err := as[provider.Dialer](h.instance())
	if err != nil {
		return nil, err
	}
	conn, err := dialer.Dial(ctx, port)
	if err != nil {
		return nil, err
	}
	return as[wire.HalfCloser](conn)
}

// as returns value as one of the contract's optional interfaces.
func as[T any](value any) (T, error) {
	converted, ok := value.(T)
	if !ok {
		return converted, fmt.Errorf("%w: the far engine has no %v", errors.ErrUnsupported, reflect.TypeFor[T]())
	}
	return converted, nil
}
