package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"golang.org/x/net/netutil"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/text/decode"
	"github.com/sandbox/sandbox/server/e2b"
)

// maxConnections bounds the connections that the server has open.
const maxConnections = 8192

// defaultOutlive is ample for a restart. Where names are shared, their leases allow only sharedOutlive.
const (
	defaultOutlive = 10 * time.Minute
	sharedOutlive  = 90 * time.Second
)

// serveFlags are the flags of `sandbox serve`.
type serveFlags struct {
	// specFlags apply to every template.
	specFlags
	listen, domain              string
	tls                         specfile.TLS
	publicPorts, buildTemplates bool
	images                      []string
	outlive                     specfile.Duration
	// handsOver says that SIGTERM may leave the sandboxes running.
	handsOver bool
}

// serveCommand returns `sandbox serve`.
func serveCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use: "serve", Short: "Serve the API that E2B's SDKs speak", Args: cobra.NoArgs,
		Long: "Serve the API that E2B's SDKs speak. The flags that describe a sandbox apply to every template.\n" +
			"With no templates in a file, they describe \"base\" and \"code-interpreter-v1\".",
		RunE: func(cmd *cobra.Command, _ []string) error {
			f.handsOver = childrenSurvive(cmd.Flags().Changed("outlive"))
			return f.serve(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.file, "file", "f", "", "read templates, keys and limits from a YAML or JSON `FILE`")
	flags.StringVar(&f.listen, "listen", "", "listen on `ADDR:PORT` (default 127.0.0.1:3000)")
	flags.StringVar(&f.domain, "domain", "", "serve guests' ports at PORT-ID.`DOMAIN` (default localhost, with the port)")
	flags.BoolVar(&f.publicPorts, "public-ports", false, "serve guests' ports without a token, as E2B does")
	flags.StringVar(&f.tls.Cert, "tls-cert", "", "use TLS, with the certificates in `FILE`")
	flags.StringVar(&f.tls.Key, "tls-key", "", "use TLS, with the private key in `FILE`")
	flags.BoolVar(&f.buildTemplates, "build-templates", false,
		"build the project's images for the two default templates; the steps may reach any public host")
	flags.StringArrayVar(&f.images, "allow-image", nil, "let clients build templates from the images that match `PATTERN`")
	f.outlive = specfile.Duration(defaultOutlive)
	flags.Var(textFlag{&f.outlive}, "outlive", "let sandboxes run on for `TIME` while no server does")
	f.registerGuest(flags)
	return cmd
}

// serve runs the E2B server until a signal comes, and then pauses its sandboxes or leaves them to the next server.
func (f *serveFlags) serve(ctx context.Context) (err error) {
	var file specfile.Server
	if f.file != "" {
		if file, err = specfile.LoadServer(f.file); err != nil {
			return err
		}
	}
	if f.providers, err = f.cluster.providers(file.Kubernetes); err != nil {
		return err
	}
	opts, err := f.options(file)
	if err != nil {
		return err
	}
	address := cmp.Or(f.listen, file.Listen, "127.0.0.1:3000")
	server, listener, err := listenFor(ctx, address, cmp.Or(f.tls, file.TLS))
	if err != nil {
		return err
	}
	defer listener.Close()
	opts.Domain = cmp.Or(f.domain, file.Domain, fmt.Sprint("localhost:", listener.Addr().(*net.TCPAddr).Port))

	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	defer signal.Stop(terminated)
	ctx, stop := signal.NotifyContext(ctx, stopSignals...)
	defer stop()
	cfg, err := managerConfig(ctx, f.providers)
	if err != nil {
		return err
	}
	opts.Outlive = time.Duration(f.outlive)
	if cfg.ShareNames {
		opts.Outlive = min(opts.Outlive, sharedOutlive)
	}
	cfg.Budget = file.Budget.Convert()
	// A server prints no denials or recoveries, which are its clients' concern.
	cfg.Egress.OnEvent = nil
	cfg.OnEvent = nil
	cfg.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{
		Level: slog.LevelWarn, ReplaceAttr: errorsForUser,
	}))
	opts.Logger = cfg.Logger
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() {
		closeErr := m.Close()
		err = errors.Join(err, closeErr)
	}()
	dir, err := state.Default()
	if err != nil {
		return err
	}
	opts.Dir = filepath.Join(dir, "e2b")
	if opts.Keys, err = apiKeys(ctx, file, dir); err != nil {
		return err
	}
	if f.buildTemplates {
		if err := buildOwnTemplates(ctx, m, opts.Templates); err != nil {
			return err
		}
	}
	handler, err := e2b.New(ctx, m, opts)
	if err != nil {
		return err
	}
	tellTemplates(opts.Templates)
	server.Handler = handler
	err = serveUntil(ctx, server, listener)
	stop() // a second signal ends the program, and the next start saves the files
	signal.Stop(terminated)
	shutDown := handler.Shutdown
	if len(terminated) > 0 && opts.Outlive > 0 && f.handsOver {
		tell("leaving the sandboxes to the next server, for %v", opts.Outlive)
		shutDown = handler.Detach
	} else {
		tell("pausing the sandboxes")
	}
	shutdownErr := shutDown(context.WithoutCancel(ctx))
	closeErr := server.Close()
	return errors.Join(err, shutdownErr, closeErr)
}

// tellTemplates says which image each template has, and what it can reach, since E2B's own reach the internet.
func tellTemplates(templates map[string]e2b.Template) {
	for _, name := range slices.Sorted(maps.Keys(templates)) {
		spec := templates[name].Spec
		network := "no network; --allow gives it hosts"
		if spec.Egress.AllowAll {
			network = "every public host"
		} else if len(spec.Egress.Allow)+len(spec.Egress.Routes)+len(spec.Egress.Secrets) > 0 {
			network = "only the hosts that it allows"
		}
		tell("template %s has the image %s, and %s", name, cmp.Or(spec.Image, "host"), network)
	}
}

// childrenSurvive is false in the main process of a container or of a service of systemd's, whose end is that of every
// process that it has started. It is false in that process's child too, since the main one may be only a wrapper such
// as tini, unless the user has asked for a time to outlive.
func childrenSurvive(isAsked bool) bool {
	isMain := func(pid int) bool { return pid <= 1 || os.Getenv("SYSTEMD_EXEC_PID") == strconv.Itoa(pid) }
	return !isMain(os.Getpid()) && (isAsked || !isMain(os.Getppid()))
}

// listenFor returns an HTTP server that has no handler yet, and its listener. An address without a host is on
// loopback. The server uses TLS if files are given.
func listenFor(ctx context.Context, address string, files specfile.TLS) (*http.Server, net.Listener, error) {
	server := &http.Server{
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 10 * time.Minute, MaxHeaderBytes: 64 << 10,
		Protocols: new(http.Protocols), ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	if files != (specfile.TLS{}) {
		certificate, err := loadCertificate(files)
		if err != nil {
			return nil, nil, fmt.Errorf("TLS needs a certificate and its key: %w", err)
		}
		server.TLSConfig = &tls.Config{Certificates: []tls.Certificate{certificate}}
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, nil, fmt.Errorf("listen: use ADDR:PORT: %w", err)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port))
	if err != nil {
		return nil, nil, err
	}
	return server, netutil.LimitListener(listener, maxConnections), nil
}

// loadCertificate reads a certificate and its private key from PEM files.
func loadCertificate(files specfile.TLS) (tls.Certificate, error) {
	cert, err := os.ReadFile(files.Cert)
	if err != nil {
		return tls.Certificate{}, err
	}
	key, err := os.ReadFile(files.Key)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair([]byte(decode.Text(cert)), []byte(decode.Text(key)))
}

// serveUntil prints the variables that clients need, and serves until ctx ends or the server fails.
func serveUntil(ctx context.Context, server *http.Server, listener net.Listener) error {
	scheme := "http"
	serve := server.Serve
	if server.TLSConfig != nil {
		scheme = "https"
		serve = func(l net.Listener) error { return server.ServeTLS(l, "", "") }
	} else if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		fmt.Fprintln(os.Stderr, "sandbox: without TLS, keys and tokens cross the network as they are")
	}
	fmt.Printf("export E2B_API_URL=%s://%s E2B_SANDBOX_URL=%[1]s://%[2]s\n", scheme, listener.Addr())
	_, _ = daemon.SdNotify(true, daemon.SdNotifyReady) // a service manager that is not told says so itself
	failed := make(chan error, 1)
	go func() { failed <- serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}
