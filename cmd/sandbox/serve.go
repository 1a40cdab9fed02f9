package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/net/netutil"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/text/specfile"
	"github.com/sandbox/sandbox/server/e2b"
)

const maxConnections = 8192

type serveFlags struct {
	// specFlags apply to every template.
	specFlags
	listen, domain string
	tls            specfile.TLS
	publicPorts    bool
}

func serveCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use: "serve", Short: "Serve the API that E2B's SDKs speak", Args: cobra.NoArgs,
		Long: "Serve the API that E2B's SDKs speak. The flags that describe a sandbox apply to every template.\n" +
			"With no templates in a file, they describe \"base\" and \"code-interpreter-v1\".",
		RunE: func(cmd *cobra.Command, _ []string) error { return f.serve(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.file, "file", "f", "", "read templates, keys and limits from a YAML or JSON `FILE`")
	flags.StringVar(&f.listen, "listen", "", "listen on `ADDR:PORT` (default 127.0.0.1:3000)")
	flags.StringVar(&f.domain, "domain", "", "serve guests' ports at PORT-ID.`DOMAIN` (default localhost, with the port)")
	flags.BoolVar(&f.publicPorts, "public-ports", false, "serve guests' ports without a token, as E2B does")
	flags.StringVar(&f.tls.Cert, "tls-cert", "", "use TLS, with the certificates in `FILE`")
	flags.StringVar(&f.tls.Key, "tls-key", "", "use TLS, with the private key in `FILE`")
	f.registerGuest(flags)
	return cmd
}

func (f *serveFlags) serve(ctx context.Context) (err error) {
	var file specfile.Server
	if f.file != "" {
		if file, err = specfile.LoadServer(f.file); err != nil {
			return err
		}
	}
	opts, err := f.options(file)
	if err != nil {
		return err
	}
	server, listener, err := listenFor(ctx, cmp.Or(f.listen, file.Listen, "127.0.0.1:3000"), cmp.Or(f.tls, file.TLS))
	if err != nil {
		return err
	}
	defer listener.Close()
	opts.Domain = cmp.Or(f.domain, file.Domain, fmt.Sprint("localhost:", listener.Addr().(*net.TCPAddr).Port))

	ctx, stop := signal.NotifyContext(ctx, forwarded...)
	defer stop()
	cfg, err := managerConfig(ctx)
	if err != nil {
		return err
	}
	cfg.Budget, cfg.Egress.OnEvent, cfg.OnEvent = file.Budget.Convert(), nil, nil
	cfg.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	opts.Logger = cfg.Logger
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	dir, err := state.Default()
	if opts.Dir = filepath.Join(dir, "e2b"); err == nil {
		opts.Keys, err = apiKeys(ctx, file, dir)
	}
	if err != nil {
		return err
	}
	handler, err := e2b.New(ctx, m, opts)
	if err != nil {
		return err
	}
	server.Handler = handler
	err = serveUntil(ctx, server, listener)
	stop() // a second signal ends the program, and the next start saves the files
	fmt.Fprintln(os.Stderr, "sandbox: pausing the sandboxes")
	return errors.Join(err, handler.Shutdown(context.WithoutCancel(ctx)), server.Close())
}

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

func loadCertificate(files specfile.TLS) (tls.Certificate, error) {
	cert, certErr := os.ReadFile(files.Cert)
	key, keyErr := os.ReadFile(files.Key)
	if err := cmp.Or(certErr, keyErr); err != nil {
		return tls.Certificate{}, err
	}
	mark := []byte("\ufeff")
	return tls.X509KeyPair(bytes.TrimPrefix(cert, mark), bytes.TrimPrefix(key, mark))
}

func serveUntil(ctx context.Context, server *http.Server, listener net.Listener) error {
	scheme, serve := "http", server.Serve
	if server.TLSConfig != nil {
		scheme, serve = "https", func(l net.Listener) error { return server.ServeTLS(l, "", "") }
	} else if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		fmt.Fprintln(os.Stderr, "sandbox: without TLS, keys and tokens cross the network as they are")
	}
	fmt.Printf("export E2B_API_URL=%s://%s E2B_SANDBOX_URL=%[1]s://%[2]s\n", scheme, listener.Addr())
	failed := make(chan error, 1)
	go func() { failed <- serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}
