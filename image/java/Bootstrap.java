package quickmatch;

import com.amazonaws.services.lambda.crac.Context;
import com.amazonaws.services.lambda.crac.Core;
import com.amazonaws.services.lambda.crac.Resource;
import com.amazonaws.services.lambda.runtime.api.client.AWSLambda;
import java.lang.reflect.Field;
import java.security.SecureRandom;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import sun.misc.Unsafe;

/** Runs the stock Lambda client, with a first after-restore hook that reseeds Java's generators. */
public final class Bootstrap implements Resource {
    /** The client holds its hooks weakly. */
    private static Bootstrap hook;

    private final SecureRandom kernel = new SecureRandom();
    private final List<Object> devices = statics(
            "sun.security.provider.NativePRNG.INSTANCE",
            "sun.security.provider.NativePRNG$Blocking.INSTANCE",
            "sun.security.provider.NativePRNG$NonBlocking.INSTANCE");
    private final List<Object> generators = statics(
            "java.lang.Math$RandomNumberGeneratorHolder.randomNumberGenerator",
            "java.lang.StrictMath$RandomNumberGeneratorHolder.randomNumberGenerator");
    private final List<Object> seeders = statics(
            "java.util.Random.seedUniquifier",
            "java.util.SplittableRandom.defaultGen",
            "java.util.concurrent.ThreadLocalRandom.seeder");
    private final Field readAhead = field("sun.security.provider.NativePRNG$RandomIO.buffered");
    private final Field shuffler = field("java.util.Collections.r");
    private final Field threadSeed = field("java.lang.Thread.threadLocalRandomSeed");
    private final Field deviceLock = field("sun.security.provider.NativePRNG$RandomIO.LOCK_GET_BYTES");
    private final Semaphore locked = new Semaphore(0);
    private final Semaphore restored = new Semaphore(0);
    private List<Object> secureSeeders;
    private Thread[] threads;

    private Bootstrap() throws ReflectiveOperationException {}

    public static void main(String[] arguments) throws ReflectiveOperationException {
        hook = new Bootstrap();
        Core.getGlobalContext().register(hook);
        AWSLambda.main(new String[] {System.getenv("_HANDLER")});
    }

    @Override
    public void beforeCheckpoint(Context<? extends Resource> context) throws Exception {
        threads = Thread.getAllStackTraces().keySet().toArray(new Thread[0]);
        secureSeeders = loadedSecureSeeders();
        // A rehearsal, so that no clone has to load the classes that it needs.
        reseed();

        Thread keeper = new Thread(() -> {
            lockUntilRestored(devices);
            // Ending a thread would slow every start.
            while (true) {
                LockSupport.park();
                Thread.interrupted();
            }
        }, "quickmatch-random");
        keeper.setDaemon(true);
        keeper.start();
        locked.acquire();
    }

    @Override
    public void afterRestore(Context<? extends Resource> context) throws Exception {
        restored.release();
        reseed();
    }

    /**
     * SecureRandom reads the kernel's bytes ahead, and another thread may wake in a clone before
     * the hook runs. So all threads are kept from those bytes until they are discarded.
     */
    private void lockUntilRestored(List<Object> rest) {
        if (rest.isEmpty()) {
            locked.release();
            restored.acquireUninterruptibly();
            return;
        }
        try {
            synchronized (deviceLock.get(rest.get(0))) {
                readAhead.setInt(rest.get(0), 0);
                lockUntilRestored(rest.subList(1, rest.size()));
            }
        } catch (IllegalAccessException error) {
            throw new AssertionError("the fields were made accessible", error);
        }
    }

    /** The generators that seed each new SHA1PRNG and DRBG, if init has made them. */
    @SuppressWarnings("removal")
    private static List<Object> loadedSecureSeeders() throws ReflectiveOperationException {
        Unsafe unsafe = (Unsafe) field("sun.misc.Unsafe.theUnsafe").get(null);
        Field sha1 = field("sun.security.provider.SecureRandom$SeederHolder.seeder");
        Field drbg = field("sun.security.provider.AbstractDrbg$SeederHolder.seeder");
        List<Object> loaded = new ArrayList<>();
        if (!unsafe.shouldBeInitialized(sha1.getDeclaringClass())) loaded.add(sha1.get(null));
        if (!unsafe.shouldBeInitialized(drbg.getDeclaringClass())) {
            // This one is a lambda, which has captured the generator.
            Field captured = drbg.get(null).getClass().getDeclaredFields()[0];
            captured.setAccessible(true);
            loaded.add(captured.get(drbg.get(null)));
        }
        return loaded;
    }

    private void reseed() throws ReflectiveOperationException {
        for (Object seeder : secureSeeders) {
            byte[] seed = new byte[32];
            kernel.nextBytes(seed);
            seeder.getClass().getMethod("engineSetSeed", byte[].class).invoke(seeder, seed);
        }
        for (Object generator : generators) ((Random) generator).setSeed(kernel.nextLong());
        // Odd, because one of them is only ever multiplied.
        for (Object seeder : seeders) ((AtomicLong) seeder).set(kernel.nextLong() | 1);
        for (Thread thread : threads) threadSeed.setLong(thread, kernel.nextLong());
        shuffler.set(null, null);
    }

    private static List<Object> statics(String... names) throws ReflectiveOperationException {
        List<Object> values = new ArrayList<>();
        for (String name : names) values.add(field(name).get(null));
        return values;
    }

    private static Field field(String name) throws ReflectiveOperationException {
        int dot = name.lastIndexOf('.');
        Field field = Class.forName(name.substring(0, dot)).getDeclaredField(name.substring(dot + 1));
        field.setAccessible(true);
        return field;
    }
}
