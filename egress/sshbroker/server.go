package sshbroker

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandbox/sandbox/egress"
)

const (
	loginTimeout = time.Minute
	// maxChannels bounds one connection's sessions and forwards, each of which may buffer 2 MiB. It is sshd's default.
	maxChannels = 10
)

// hostKey is what the gateway answers with, for every host. It lasts as long as the sandbox's identity.
func hostKey(id *egress.Identity) ssh.Signer {
	signer, _ := ssh.NewSignerFromSigner(ed25519.NewKeyFromSeed(id.Derive("ssh host key"))) // the type is supported
	return signer
}

// gitEnv has git's ssh trust the gateway's key as an authority, which changes nothing for a host without a broker.
func gitEnv(id *egress.Identity, _ string) map[string]string {
	key := strings.TrimSpace(string(ssh.MarshalAuthorizedKey(hostKey(id).PublicKey())))
	return map[string]string{"GIT_SSH_COMMAND": fmt.Sprintf(
		"ssh -o IgnoreUnknown=KnownHostsCommand -o 'KnownHostsCommand=/bin/echo @cert-authority * %s'", key)}
}

// serverConfig lets in the users that have a broker, with no credential.
func serverConfig(c *egress.Conn) (*ssh.ServerConfig, error) {
	key := hostKey(c.Identity())
	certificate := &ssh.Certificate{
		Key: key.PublicKey(), CertType: ssh.HostCert, ValidPrincipals: []string{c.Host}, ValidBefore: ssh.CertTimeInfinity,
	}
	if err := certificate.SignCert(rand.Reader, key); err != nil {
		return nil, err
	}
	certified, err := ssh.NewCertSigner(certificate, key)
	if err != nil {
		return nil, err
	}
	config := &ssh.ServerConfig{NoClientAuth: true, MaxAuthTries: 1}
	config.NoClientAuthCallback = func(meta ssh.ConnMetadata) (*ssh.Permissions, error) {
		if len(brokersFor(c, meta.User())) > 0 {
			return &ssh.Permissions{}, nil
		}
		refusal := egress.Refuse("no broker is for the user %.64q", meta.User())
		err := c.Report(egress.Use{Op: "login", Target: meta.User()}, refusal)
		return nil, &ssh.BannerError{Err: err, Message: fmt.Sprintln("sandbox:", err)}
	}
	// Without a method to offer, the server would hang up before the client has shown the banner.
	config.PublicKeyCallback = func(ssh.ConnMetadata, ssh.PublicKey) (*ssh.Permissions, error) {
		return nil, egress.ErrDenied
	}
	config.AddHostKey(certified)
	config.AddHostKey(key)
	return config, nil
}

func brokersFor(c *egress.Conn, user string) []egress.Broker {
	return slices.DeleteFunc(c.Brokers(), func(b egress.Broker) bool { return loginOf(b).User != user })
}

// serve handles one of the guest's connections.
func serve(ctx context.Context, c *egress.Conn) error {
	config, err := serverConfig(c)
	if err != nil {
		return err
	}
	_ = c.SetDeadline(time.Now().Add(loginTimeout)) // without it, a silent guest holds one of its own connections
	counted := &backlogConn{Conn: c}
	conn, channels, requests, err := ssh.NewServerConn(counted, config)
	if err != nil {
		return nil // a refusal has been reported, and ssh-keyscan leaves before it logs in
	}
	_ = c.SetDeadline(time.Time{})
	var serving sync.WaitGroup
	defer serving.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	g := &guest{conn: c, counted: counted, user: conn.User()}
	serving.Go(func() { g.refuseRequests(requests) })
	slots := make(chan struct{}, maxChannels)
	for channel := range channels {
		select {
		case slots <- struct{}{}:
			serving.Go(func() {
				defer func() { <-slots }()
				g.serveChannel(ctx, channel)
			})
		default:
			_ = channel.Reject(ssh.ResourceShortage, "sandbox: too many channels") // the guest may have gone
		}
	}
	return nil
}

// A guest is a connection whose user has brokers.
type guest struct {
	conn    *egress.Conn
	counted *backlogConn
	user    string
}

// refuseRequests answers the requests for the whole connection, such as that of ssh -R.
func (g *guest) refuseRequests(requests <-chan *ssh.Request) {
	for request := range requests {
		if strings.Contains(request.Type, "forward") {
			_ = g.conn.Report(egress.Use{Op: request.Type}, egress.Refuse("the server never listens for a guest"))
		}
		_ = request.Reply(false, nil) // the guest may have gone
	}
}

func (g *guest) serveChannel(ctx context.Context, offer ssh.NewChannel) {
	var err error
	switch offer.ChannelType() {
	case "session":
		g.serveSession(ctx, offer)
	case "direct-tcpip":
		err = g.forward(ctx, offer)
	default:
		err = g.conn.Report(egress.Use{Op: offer.ChannelType()}, egress.Refuse("no broker passes on such a channel"))
	}
	if err != nil {
		_ = offer.Reject(ssh.Prohibited, fmt.Sprint("sandbox: ", err)) // the guest may have gone
	}
}
