import java.security.GeneralSecurityException;
import java.security.SecureRandom;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentLinkedDeque;

/** A thread that is drawing when the template is taken, and so is the first to run in a clone. */
public class Eager {
    private record Draw(long began, long secure, String uuid) {}

    private final ConcurrentLinkedDeque<Draw> draws = new ConcurrentLinkedDeque<>();
    private final SecureRandom secure = new SecureRandom();
    private volatile boolean stop;

    public Eager() throws GeneralSecurityException {
        fromNew("DRBG");
        fromNew("SHA1PRNG");
        draw();
        new Thread(() -> {
            while (!stop) {
                draw();
                Thread.yield();
            }
        }).start();
    }

    public List<Object> handler(Map<String, Double> event) throws Exception {
        double after = event.get("after") * 1000;
        while (draws.getLast().began < after) Thread.sleep(1);
        stop = true;
        Draw first = draws.stream().filter(draw -> draw.began >= after).findFirst().get();
        return List.of(first.secure, first.uuid, fromNew("DRBG"), fromNew("SHA1PRNG"));
    }

    private void draw() {
        draws.add(new Draw(System.currentTimeMillis(), secure.nextLong(), UUID.randomUUID().toString()));
    }

    private static long fromNew(String algorithm) throws GeneralSecurityException {
        return SecureRandom.getInstance(algorithm).nextLong();
    }
}
