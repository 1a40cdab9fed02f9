package sshbroker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"sync"

	"golang.org/x/crypto/ssh"

	"github.com/sandbox/sandbox/egress"
)

const (
	// maxKept bounds the requests of a channel that wait to be passed on, and maxKeptBytes the payload of each.
	maxKept      = 32
	maxKeptBytes = 8 << 10
	// failedStatus is what ssh itself exits with when it cannot run a command.
	failedStatus = 255
)

var (
	startingRequests = []string{"exec", "shell", "subsystem"}
	// The agent and X11 are in neither list, since they would let the server reach into the guest's side.
	setUpRequests   = []string{"env", "pty-req"}
	runningRequests = []string{"window-change", "signal", "break", "eow@openssh.com"}
	gitProtocol     = regexp.MustCompile(`^version=\d$`)
)

// serveSession waits for the request that starts a session. The server is not dialled before that has been allowed.
func (g *guest) serveSession(ctx context.Context, offer ssh.NewChannel) {
	channel, requests, err := offer.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	var setUp []*ssh.Request
	for request := range requests {
		isStart := slices.Contains(startingRequests, request.Type)
		isKept := mayKeep(request, setUpRequests) && len(setUp) < maxKept
		if isKept {
			setUp = append(setUp, request)
		}
		_ = request.Reply(isStart || isKept, nil) // a refusal is better shown as a command's error
		if !isStart {
			continue
		}
		if err := g.runSession(ctx, g.endOf(channel, requests), setUp, request); err != nil {
			fmt.Fprintln(channel.Stderr(), "sandbox:", err)
			_, _ = channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{failedStatus}))
		}
		return
	}
}

func mayKeep(request *ssh.Request, types []string) bool {
	return slices.Contains(types, request.Type) && len(request.Payload) <= maxKeptBytes
}

// keepRunning answers a guest's requests until its channel closes, and yields those that are for the server. It never
// waits for its reader: while a request is unread, package ssh does not notice that the connection has ended, so a
// write to a guest that grants no window would wait for ever.
func keepRunning(requests <-chan *ssh.Request) <-chan *ssh.Request {
	kept := make(chan *ssh.Request, maxKept)
	go func() {
		defer close(kept)
		for request := range requests {
			_ = request.Reply(false, nil) // the guest may have gone
			if mayKeep(request, runningRequests) && len(kept) < maxKept {
				kept <- request
			}
		}
	}()
	return kept
}

// An end is one side's channel, with its requests.
type end struct {
	ssh.Channel
	requests <-chan *ssh.Request
}

func (g *guest) endOf(channel ssh.Channel, requests <-chan *ssh.Request) end {
	return end{countedChannel{channel, g.counted}, keepRunning(requests)}
}

// runSession decides on a session, starts it on the server, and relays it.
func (g *guest) runSession(ctx context.Context, client end, setUp []*ssh.Request, start *ssh.Request) error {
	var asked struct{ Command string }
	_ = ssh.Unmarshal(start.Payload, &asked) // a shell has none, and what is malformed counts as empty
	use := egress.Use{Op: start.Type, Target: asked.Command}
	broker, command, err := choose(brokersFor(g.conn, g.user), start.Type, asked.Command)
	if err != nil {
		return g.conn.Report(use, err)
	}
	if !loginOf(broker).Shell {
		setUp = slices.DeleteFunc(setUp, func(r *ssh.Request) bool { return !namesGitProtocol(r) })
	}
	return g.withServer(ctx, broker, use, func(server ssh.Conn) error {
		channel, requests, err := server.OpenChannel("session", nil)
		if err != nil {
			return err
		}
		for _, request := range setUp {
			_, _ = channel.SendRequest(request.Type, false, request.Payload) // a failure shows in the start
		}
		var payload []byte
		if start.Type != "shell" {
			payload = ssh.Marshal(struct{ Command string }{command})
		}
		if ok, err := channel.SendRequest(start.Type, true, payload); !ok {
			go ssh.DiscardRequests(requests)
			return errors.Join(errors.New("the server refused to start it"), err)
		}
		join(client, end{channel, requests})
		return nil
	})
}

func namesGitProtocol(r *ssh.Request) bool {
	var variable struct{ Name, Value string }
	return r.Type == "env" && ssh.Unmarshal(r.Payload, &variable) == nil &&
		variable.Name == "GIT_PROTOCOL" && gitProtocol.MatchString(variable.Value)
}

// forward serves a channel of ssh -L or -J. It returns an error only if the channel has not been accepted.
func (g *guest) forward(ctx context.Context, offer ssh.NewChannel) error {
	var to struct {
		Host       string
		Port       uint32
		Origin     string
		OriginPort uint32
	}
	err := ssh.Unmarshal(offer.ExtraData(), &to)
	use := egress.Use{Op: "forward", Target: net.JoinHostPort(to.Host, fmt.Sprint(to.Port))}
	brokers := brokersFor(g.conn, g.user)
	i := slices.IndexFunc(brokers, func(b egress.Broker) bool { return loginOf(b).Forward })
	if err != nil || i < 0 {
		return g.conn.Report(use, egress.Refuse("no broker may forward"))
	}
	return g.withServer(ctx, brokers[i], use, func(server ssh.Conn) error {
		far, farRequests, err := server.OpenChannel(offer.ChannelType(), ssh.Marshal(to))
		if err != nil {
			return err
		}
		near, nearRequests, err := offer.Accept()
		if err != nil {
			go ssh.DiscardRequests(farRequests)
			return err
		}
		defer near.Close()
		join(g.endOf(near, nearRequests), end{far, farRequests})
		return nil
	})
}

// withServer has a use decided on, logs in to the real server, and calls work.
func (g *guest) withServer(ctx context.Context, b egress.Broker, use egress.Use, work func(ssh.Conn) error) error {
	use.Secrets = []string{b.Name}
	done, err := g.conn.Decide(ctx, use)
	if err != nil {
		return err
	}
	server, err := logIn(ctx, g.conn, b)
	if err == nil {
		defer server.Close()
		defer context.AfterFunc(ctx, func() { server.Close() })()
		err = work(server)
	}
	done(err)
	if err != nil {
		return g.conn.Report(use, err)
	}
	return nil
}

// join relays a channel until the server has closed it, and all of its output has been delivered.
func join(client, server end) {
	go func() {
		_, _ = io.Copy(server, client) // an error shows at the other end
		_ = server.CloseWrite()
	}()
	go func() {
		defer server.Close()
		for request := range client.requests {
			_, _ = server.SendRequest(request.Type, false, request.Payload)
		}
	}()
	var output, all sync.WaitGroup
	output.Go(func() { _, _ = io.Copy(client, server) })
	output.Go(func() { _, _ = io.Copy(client.Stderr(), server.Stderr()) })
	all.Go(func() {
		output.Wait()
		_ = client.CloseWrite()
	})
	for request := range server.requests {
		if request.Type == "exit-status" || request.Type == "exit-signal" {
			_, _ = client.SendRequest(request.Type, false, request.Payload)
		}
		_ = request.Reply(false, nil)
	}
	all.Wait()
}
