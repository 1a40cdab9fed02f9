package mcp

import (
	"context"
	"crypto/subtle"
	"net/http"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	maxRequestBody = 16 << 20
	// sessionTimeout frees the session of a client that has gone without a word.
	sessionTimeout = 24 * time.Hour
)

// Handler serves streamable HTTP to the clients that send key as their bearer token, and to none if key is empty. Their
// calls are stopped when ctx ends. A request that a browser makes for another site is refused.
func (s *Server) Handler(ctx context.Context, key string) http.Handler {
	newServer := func(*http.Request) *sdk.Server { return s.newSDKServer(ctx) }
	streamable := sdk.NewStreamableHTTPHandler(newServer, &sdk.StreamableHTTPOptions{SessionTimeout: sessionTimeout})
	guarded := http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(streamable, maxRequestBody))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if key == "" || subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+key)) != 1 {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "send the key as a bearer token", http.StatusUnauthorized)
			return
		}
		guarded.ServeHTTP(w, r)
	})
}
