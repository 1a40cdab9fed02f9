// Echo answers each request with what it was sent, and each WebSocket message likewise.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/coder/websocket"
)

func main() {
	http.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Set-Cookie", "a=b; Domain=guests.test; Path=/")
		fmt.Fprintln(w, r.Host, r.RequestURI, r.Header)
	})
	http.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			stream := websocket.NetConn(r.Context(), conn, websocket.MessageText)
			_, _ = io.Copy(stream, stream)
		}
	})
	log.Fatal(http.ListenAndServe("127.0.0.1:8000", nil))
}
