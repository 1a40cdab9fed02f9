// Package mcp offers the tools of package tools over the Model Context Protocol.
//
//	server := mcp.New(sb, mcp.Options{})
//	err := server.Run(ctx, &sdk.StdioTransport{})
//	sb = server.Sandbox() // a rollback or a restart replaces it
package mcp

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/tools"
)

// progressInterval is how often a client that asks is told that its call goes on, so that it does not give up.
const progressInterval = 5 * time.Second

type (
	// Options adjust a server. The zero value has the defaults.
	Options = tools.Options
	// Denials carries the gateway's refusals to a server.
	Denials = tools.Denials
)

// A Server serves one sandbox, which all of its clients share. The server does not close the sandbox.
type Server struct{ *tools.Set }

// New returns a server for sb.
func New(sb sandbox.Sandbox, opts Options) *Server { return &Server{tools.New(sb, opts)} }

// Run serves a client until it leaves or ctx ends. It then stops that client's calls, and waits for them.
func (s *Server) Run(ctx context.Context, transport sdk.Transport) error {
	return s.newSDKServer(ctx).Run(ctx, transport)
}

// newSDKServer returns a server whose calls are stopped when ctx ends.
func (s *Server) newSDKServer(ctx context.Context) *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "sandbox", Version: version()}, &sdk.ServerOptions{
		Instructions: s.Instructions(), Capabilities: &sdk.ServerCapabilities{},
	})
	for _, tool := range s.Tools() {
		described := &sdk.Tool{
			Name: tool.Name, Description: tool.Description, InputSchema: tool.Schema, Annotations: annotations[tool.Effect],
		}
		server.AddTool(described, handlerFor(ctx, tool))
	}
	return server
}

// annotations has none for [tools.Runs], since the protocol's defaults say as much.
var annotations = map[tools.Effect]*sdk.ToolAnnotations{
	tools.Changes: {OpenWorldHint: new(false)},
	tools.Adds:    {OpenWorldHint: new(false), DestructiveHint: new(false)},
	tools.Reads:   {OpenWorldHint: new(false), ReadOnlyHint: true},
}

// handlerFor returns a handler whose calls also end with serving.
func handlerFor(serving context.Context, tool tools.Tool) sdk.ToolHandler {
	return func(ctx context.Context, request *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		var reporting sync.WaitGroup
		defer reporting.Wait() // no progress may follow the result
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(serving, cancel)()
		if token := request.Params.GetProgressToken(); token != nil {
			reporting.Go(func() { reportProgress(ctx, request.Session, token) })
		}

		reply := tool.Call(ctx, request.Params.Arguments)
		result := &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: reply.Text}}, IsError: reply.IsError}
		for _, image := range reply.Images {
			result.Content = append(result.Content, &sdk.ImageContent{MIMEType: image.MIMEType, Data: image.Data})
		}
		return result, nil
	}
}

// reportProgress counts the seconds of a call, from its start until ctx ends.
func reportProgress(ctx context.Context, session *sdk.ServerSession, token any) {
	for passed := time.Duration(0); ; passed += progressInterval {
		progress := &sdk.ProgressNotificationParams{
			ProgressToken: token, Progress: passed.Seconds(), Message: fmt.Sprint("running for ", passed),
		}
		_ = session.NotifyProgress(ctx, progress) // the client may have left
		select {
		case <-ctx.Done():
			return
		case <-time.After(progressInterval):
		}
	}
}

// version returns the version of this module in the running program.
func version() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range append(build.Deps, &build.Main) {
			if module.Path == "github.com/sandbox/sandbox" && module.Version != "" {
				return module.Version
			}
		}
	}
	return "(devel)"
}
