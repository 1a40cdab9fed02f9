package mcp_test

import (
	"context"
	"log"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/server/mcp"
)

func ExampleNew() {
	ctx, denials := context.Background(), new(mcp.Denials)
	m, err := sandbox.Open(ctx,
		sandbox.Config{Providers: auto.Providers(), Egress: egress.Options{OnEvent: denials.Record}})
	check(err)
	defer m.Close()
	sb, err := m.Create(ctx, sandbox.Spec{Image: "python:3.13-slim",
		Egress: egress.Policy{Allow: []string{"mirror.example"}}})
	check(err)

	server := mcp.New(sb, mcp.Options{Denials: denials})
	check(server.Run(ctx, &sdk.StdioTransport{}))
	check(server.Sandbox().Close()) // a rollback replaces sb
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
