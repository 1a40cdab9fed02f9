package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

func (s *sandbox) SetEgress(ctx context.Context, policy egress.Policy) (err error) {
	ctx, end := s.begin(ctx, "set-egress")
	defer end(&err)
	policy, err = s.core.admitEgress(policy)
	if err != nil {
		return err
	}
	if err := s.require(provider.Egress); err != nil {
		return err
	}
	defer s.persist.RefreshTerms() // a first policy gives the sandbox its placeholders
	return s.gate.SetPolicy(ctx, s.instance, policy)
}

func (g *guest) Dial(ctx context.Context, port int) (net.Conn, error) {
	return g.dialFor(ctx, "", port)
}

// dialFor is Dial for a link from the sandbox source, or for the caller if that is empty.
func (g *guest) dialFor(ctx context.Context, source string, port int) (net.Conn, error) {
	defer g.life.Use()()
	action := audit.Action{Port: port}
	if source != "" {
		action.Op, action.Source = "link", source
	}
	receipt, err := g.passPort(ctx, action)
	if err != nil {
		return nil, err
	}
	conn, err := g.dial(ctx, port)
	if err != nil {
		return nil, receipt.Finish(err)
	}
	return guestConn{conn, g.life, receipt}, nil
}

func (g *guest) WaitForPort(ctx context.Context, port int) error {
	defer g.life.Use()()
	receipt, err := g.passPort(ctx, audit.Action{Op: "wait", Port: port})
	if err != nil {
		return err
	}
	return receipt.Finish(g.dialUntilAccepted(ctx, port))
}

// passPort has the gate decide on the use of a guest's port.
func (g *guest) passPort(ctx context.Context, action audit.Action) (*gate.Receipt, error) {
	if port := action.Port; port < 1 || port > 65535 {
		return nil, errs.Invalidf("port", "%d is not between 1 and 65535", port)
	}
	if err := g.require(provider.Ports); err != nil {
		return nil, err
	}
	if err := g.life.Check(lifecycle.Work); err != nil {
		return nil, err
	}
	action.Kind = audit.Port
	return g.gate.Pass(ctx, action)
}

func (g *guest) dial(ctx context.Context, port int) (net.Conn, error) {
	if err := g.life.Check(lifecycle.Work); err != nil { // the decision may have taken long
		return nil, err
	}
	dialer, ok := g.instance.(provider.Dialer)
	if !ok {
		return nil, fmt.Errorf("%s declares ports but cannot dial: %w", g.actual().Provider, errors.ErrUnsupported)
	}
	conn, err := dialer.Dial(ctx, port)
	if err != nil {
		return nil, fmt.Errorf("dial guest port %d: %w", port, g.life.Explain(err))
	}
	return conn, nil
}

func (g *guest) dialUntilAccepted(ctx context.Context, port int) error {
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		conn, err := g.dial(ctx, port)
		if err == nil {
			return conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return err
		}
		if !wake.Sleep(ctx, pause) {
			return fmt.Errorf("nothing listens on guest port %d: %w", port, ctx.Err())
		}
	}
}

// A guestConn counts its traffic as use of the sandbox. One that is merely open does not keep a sandbox from idling.
type guestConn struct {
	net.Conn
	life    *lifecycle.Machine
	receipt *gate.Receipt
}

func (c guestConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.life.Touch()
		c.receipt.Sent.Add(int64(n))
	}
	return n, err
}

func (c guestConn) Write(p []byte) (int, error) {
	c.life.Touch()
	n, err := c.Conn.Write(p)
	c.receipt.Received.Add(int64(n))
	return n, err
}

func (c guestConn) Close() error {
	defer c.receipt.Record(audit.Outcome{}, nil)
	return c.Conn.Close()
}

// CloseWrite is as on a [net.TCPConn].
func (c guestConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
