package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/visit"
)

// This file leads an [egress.Link] from one sandbox's gateway to another's port, through that one's gate.

// memberPrefix starts the name in a link to a member of the sandbox's own group. No sandbox's name has a slash.
const memberPrefix = "member/"

func checkLinks(links []egress.Link) error {
	for _, l := range links {
		if err := catalog.CheckName(l.Name); err != nil {
			return errs.Invalid("link", err)
		}
	}
	return nil
}

// dialLink is [egress.Options.DialLink]. The guest may read its errors.
func (s *sandbox) dialLink(ctx context.Context, name string, port int) (net.Conn, error) {
	d := s.description.Get()
	source := cmp.Or(d.Name, d.ID)
	if member, isInGroup := strings.CutPrefix(name, memberPrefix); isInGroup {
		target, err := s.group.await(ctx, member)
		if err != nil {
			return nil, err
		}
		return target.dialFor(ctx, source, port)
	}
	m := s.manager.Load()
	own := m.Find(nil)
	if i := slices.IndexFunc(own, func(sb Sandbox) bool { return sb.(*sandbox).description.Get().Name == name }); i >= 0 {
		return own[i].(*sandbox).dialFor(ctx, source, port)
	}
	owner, err := m.Connect(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("sandbox %s is not running, or its owner takes no connections", name)
	}
	conn, err := owner.dialFor(ctx, source, port)
	if err != nil {
		return nil, errors.Join(err, owner.Close())
	}
	return linkedConn{conn.(guestConn), owner}, nil
}

// dialFor has the owner record the connection as one from the sandbox source.
func (c *Connection) dialFor(ctx context.Context, source string, port int) (net.Conn, error) {
	if err := c.visitor.client.Ask(ctx, visit.Link, source, new(struct{})); err != nil {
		return nil, err
	}
	return c.Dial(ctx, port)
}

// A linkedConn leads to another process's sandbox, over a connection to its owner that serves nothing else.
type linkedConn struct {
	guestConn
	owner *Connection
}

func (c linkedConn) Close() error { return errors.Join(c.guestConn.Close(), c.owner.Close()) }
