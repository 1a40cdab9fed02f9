package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// echoCalls answers each message, and repeats the call's credentials wherever it can.
func echoCalls(_ any, stream grpc.ServerStream) error {
	key := metadata.ValueFromIncomingContext(stream.Context(), "authorization")
	if len(key) != 1 || key[0] != realValue {
		return status.Error(codes.Unauthenticated, "wrong key")
	}
	stream.SetTrailer(metadata.Pairs("used", key[0]))
	for {
		var message wrapperspb.StringValue
		switch err := stream.RecvMsg(&message); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case message.GetValue() == "fail":
			return status.Error(codes.FailedPrecondition, "not with "+key[0])
		}
		if err := stream.SendMsg(wrapperspb.String(message.GetValue() + " " + key[0])); err != nil {
			return err
		}
	}
}

func TestGRPC(t *testing.T) {
	w, key := newKeyedWorld(t)
	leaf, err := w.authority.leaf("api.test")
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	w.place(publicAddress+":443", listener)
	server := grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(leaf)), grpc.UnknownServiceHandler(echoCalls))
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	defer server.Stop()

	conn, err := grpc.NewClient("passthrough:///api.test:443",
		grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: pool(t, w.Identity())})),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return w.DialContext(ctx, "tcp", address)
		}))
	require.NoError(t, err)
	defer conn.Close()
	keyed := metadata.AppendToOutgoingContext(t.Context(), "authorization", key)
	var answer wrapperspb.StringValue
	var trailer metadata.MD

	require.NoError(t, conn.Invoke(keyed, "/mock/Unary", wrapperspb.String("one"), &answer, grpc.Trailer(&trailer)))
	assert.Regexp(t, `^one \*+$`, answer.GetValue())
	assert.Regexp(t, `^\*+$`, trailer.Get("used")[0])

	err = conn.Invoke(t.Context(), "/mock/Unary", wrapperspb.String("one"), &answer)
	assert.Equal(t, codes.Unauthenticated, status.Code(err), "the secret goes with a stream, not with its connection")
	err = conn.Invoke(keyed, "/mock/Unary", wrapperspb.String("fail"), &answer)
	assert.Equal(t, codes.FailedPrecondition, status.Code(err), err)
	assert.Regexp(t, `^not with \*+$`, status.Convert(err).Message())

	stream, err := conn.NewStream(keyed, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/mock/Both")
	require.NoError(t, err)
	for _, text := range []string{"one", "two"} {
		require.NoError(t, stream.SendMsg(wrapperspb.String(text)))
		require.NoError(t, stream.RecvMsg(&answer))
		assert.Regexp(t, "^"+text+` \*+$`, answer.GetValue())
	}
	require.NoError(t, stream.SendMsg(wrapperspb.String("fail")))
	assert.Equal(t, codes.FailedPrecondition, status.Code(stream.RecvMsg(&answer)))
}
